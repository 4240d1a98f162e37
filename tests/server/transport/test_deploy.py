"""The files in deploy/ are consistent with the programs."""

import argparse
import importlib
import re
import shlex
from pathlib import Path

import yaml

from lgmf_client.enforcement.policy import Policy

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"


def extract_commands(text: str) -> list[list[str]]:
    lines = re.findall(r"lgmf-(?:server|client) [a-z]+ .*", text.replace("\\\n", " "))
    return [shlex.split(re.sub(r"\$\{\w+:-(.*)\}", r"\1", line)) for line in lines]


def test_compose_and_systemd_commands_parse():
    files = [DEPLOY / "compose.yaml", *DEPLOY.glob("systemd/*.service")]
    commands = [command for file in files for command in extract_commands(file.read_text())]
    assert len(commands) == 8
    for program, name, *arguments in commands:
        parser = argparse.ArgumentParser()
        module = importlib.import_module(f"{program.replace('-', '_')}.commands.{name}")
        module.add_arguments(parser)
        assert parser.parse_known_args(arguments)[1] == []


def test_compose_file_publishes_no_port_and_mounts_no_data_in_the_coordinator():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    assert not any("ports" in service for service in services.values())
    assert services["coordinator"]["volumes"] == ["coordinator:/var/lib/lgmf"]


def test_image_copies_existing_files_and_runs_as_non_root():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    allowed = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    for line in re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.MULTILINE):
        for source in line.split():
            assert (ROOT / source).exists()
            assert f"!{source}" in allowed
    assert re.findall(r"^USER (.*)", dockerfile, re.MULTILINE) == ["10001"]


def test_example_policy_equals_the_defaults():
    assert Policy.read(DEPLOY / "policy.yaml") == Policy()


def test_client_service_joins_only_an_approved_study():
    [command] = extract_commands((DEPLOY / "systemd" / "lgmf-client.service").read_text())
    assert "--approve=${LGMF_APPROVAL}" in command and "--yes" not in command
