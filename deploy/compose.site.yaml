# See docs/installing.md. SURLON_DATA is the folder of the site's tables and scans, and SURLON_INBOX one for
# federation.json and the study files.
name: surlon-site
services:
  site:
    extends: { file: services.yaml, service: site }
    image: surlon-site:0.2.0
    ports:
      - "127.0.0.1:9472:9472"
    volumes:
      - state:/var/lib/surlon
      - ${SURLON_BACKUPS:-backups}:/backups
      - ${SURLON_DATA:?set it to a folder}:/data:ro
      - ${SURLON_INBOX:?set it to a folder}:/inbox:ro
volumes:
  state:
  backups:
