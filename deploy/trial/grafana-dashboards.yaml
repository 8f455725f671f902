apiVersion: 1
providers:
  - { name: surlon, type: file, options: { path: /etc/monitoring } }
