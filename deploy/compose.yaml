# A coordinator and three synthetic hospitals on one machine:
#   docker compose -f deploy/compose.yaml up --build
# No port is published, and the containers cannot reach the internet.
# Synthetic sites approve any study. For real data, name the one study that is approved:
#   LGMF_CONSENT=--approve=CODE docker compose ...
name: lgmf

x-lgmf: &lgmf
  image: lgmf
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-after-setup: &after-setup
  <<: *lgmf
  depends_on:
    setup: {condition: service_completed_successfully}

services:
  # Automates the manual set-up: it creates each site's data and distributes the invites.
  setup:
    <<: *lgmf
    build: {context: .., dockerfile: deploy/Dockerfile}
    volumes: ["coordinator:/var/lib/lgmf", "demo:/demo"]
    command:
      - sh
      - -ec
      - |
        test -e /demo/data/site-03 || lgmf-server synthesise /demo/data --sites 3 --subjects 900
        test -e federation/roster.json ||
          lgmf-server init federation --address coordinator:8443 --sites site-01,site-02,site-03
        cp federation/invites/*.invite /demo

  coordinator:
    <<: *after-setup
    restart: on-failure:3  # Not for sites: reconnecting would reveal the result of local checks.
    command: lgmf-server run federation --yes
    volumes: ["coordinator:/var/lib/lgmf"]

  site-01:
    <<: *after-setup
    command: lgmf-client join /demo/site-01.invite --data /demo/data/site-01 --home . ${LGMF_CONSENT:---yes}
    volumes: ["site-01:/var/lib/lgmf", "demo:/demo:ro"]

  site-02:
    <<: *after-setup
    command: lgmf-client join /demo/site-02.invite --data /demo/data/site-02 --home . ${LGMF_CONSENT:---yes}
    volumes: ["site-02:/var/lib/lgmf", "demo:/demo:ro"]

  site-03:
    <<: *after-setup
    command: lgmf-client join /demo/site-03.invite --data /demo/data/site-03 --home . ${LGMF_CONSENT:---yes}
    volumes: ["site-03:/var/lib/lgmf", "demo:/demo:ro"]

networks:
  default: {internal: true}

volumes:
  coordinator:
  demo:
  site-01:
  site-02:
  site-03:
