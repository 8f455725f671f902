# See docs/installing.md. SURLON_INBOX is a folder for the sites' requests and the study files.
name: surlon-coordinator
services:
  coordinator:
    extends: { file: services.yaml, service: coordinator }
    image: surlon-coordinator:0.2.0
    ports:
      - "8443:8443"
      - "127.0.0.1:9470:9470"
    volumes:
      - state:/var/lib/surlon
      - ${SURLON_BACKUPS:-backups}:/backups
      - ${SURLON_INBOX:?set it to a folder}:/inbox:ro
volumes:
  state:
  backups:
