# What the Compose files extend. It is not run by itself.
services:
  confined:
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  coordinator:
    extends: confined
    build: { context: .., dockerfile: deploy/Dockerfile, target: coordinator }
    restart: unless-stopped

  site:
    extends: confined
    build: { context: .., dockerfile: deploy/Dockerfile, target: site }
    restart: unless-stopped
