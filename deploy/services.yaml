# What the Compose files extend. It is not run by itself.
services:
  confined:
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # A core dump would hold keys, and at a site patients' records.
    ulimits: { core: 0 }
    # Docker's default log grows without limit.
    logging: { driver: local }
    # The images are built or loaded here. One of the same name in a registry would be a stranger's.
    pull_policy: never

  coordinator:
    extends: confined
    build: { context: .., dockerfile: deploy/Dockerfile, target: coordinator }
    restart: unless-stopped

  site:
    extends: confined
    build: { context: .., dockerfile: deploy/Dockerfile, target: site }
    restart: unless-stopped
