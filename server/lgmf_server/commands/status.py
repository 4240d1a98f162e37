"""Show the study's progress, its privacy cost and the state of each site."""

import argparse

from lgmf_server.commands import add_federation_argument
lazy from lgmf_core.transport.invite import compute_ca_fingerprint
lazy from lgmf_server.transport.federation_directory import FederationDirectory
lazy from lgmf_server.transport.status import CoordinatorStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_federation_argument(parser)


def run_command(arguments: argparse.Namespace) -> None:
    federation = FederationDirectory(arguments.federation)
    registry, is_running = federation.registry, federation.is_running()
    status = (
        CoordinatorStatus.read(federation.status_file) if federation.status_file.exists() else None
    )
    print(f"Federation {compute_ca_fingerprint(federation.authority.certificate)}")
    print(f"Coordinator: {'running' if is_running else 'not running'}, at {registry.address}")
    if status:
        time_left = f", {status.time_left}" if is_running and status.time_left else ""
        print(
            f"Study {status.study}: {status.completed_fraction:.0%}, {status.activity}{time_left}"
        )
        if is_running and status.pending_sites:
            print(f"Waiting for a reply from {', '.join(status.pending_sites)}")
        if status.spending:
            print(f"Privacy: {status.spending}")
    else:
        print("No study has begun.")
    print()

    rows = [("Site", "State", "Fingerprint")]
    for name, registration in registry.registrations.items():
        identity = registration.public_identity
        if registration.is_revoked:
            state = "revoked"
        elif registration.is_expired:
            state = "invite expired"
        elif identity is None:
            state = f"invited until {registration.expires_at:%Y-%m-%d}"
        elif status and name in status.delivered_sites:
            state = "has the model"
        elif is_running and status and name in status.connected_sites:
            state = "connected"
        else:
            state = "disconnected"
        rows.append((name, state, identity.fingerprint if identity else ""))
    name_width, state_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, state, fingerprint in rows:
        print(f"{name:{name_width}}  {state:{state_width}}  {fingerprint}".rstrip())
