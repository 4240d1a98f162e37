"""Study approval by a site's administrator in a networked federation."""

import re

import pytest

from lgmf_client.cli import main as client_main
from lgmf_client.enforcement.consent import ApprovalOptions
from lgmf_core.support.errors import RefusedError
from server.transport.threaded_federation import wait_for_all
from server.transport.toy_federation import TIMEOUT_SECONDS, wait_until


def test_non_interactive_enrolment_requires_this_studys_approval_code(deployment, capsys):
    invite, page = deployment.federation.get_invite_path("A"), deployment.directory / "terms.html"
    terms_command = f"terms {invite} --home {deployment.directory / 'A'} --out {page}"
    assert client_main(f"{terms_command} --study {deployment.federation.study_file}".split()) == 0
    approval_code = capsys.readouterr().out.split()[-1]
    server = deployment.start_server()
    wait_until(lambda: deployment.activities)
    assert client_main(terms_command.split()) == 0
    assert approval_code in page.read_text()
    assert "A total over sites, with noise" in page.read_text()

    for wrong_code in ("", "0000"):
        client = deployment.start_client("A", ApprovalOptions(approval_code=wrong_code))
        with pytest.raises(RefusedError, match=f"--approve {approval_code} or --yes"):
            client.result(TIMEOUT_SECONDS)
    assert deployment.federation.registry.registrations["A"].public_identity is None

    approval = ApprovalOptions(approval_code=approval_code)
    wait_for_all([server, *(deployment.start_client(site, approval) for site in "ABC")])

    second_server = deployment.start_server(new=True)
    with pytest.raises(RefusedError, match="not been approved") as error_info:
        deployment.start_client("A", approval).result(TIMEOUT_SECONDS)
    [new_code] = re.findall(r"--approve (\S+/\S+)", str(error_info.value))
    new_approval = ApprovalOptions(approval_code=new_code)
    wait_for_all([second_server, *(deployment.start_client(site, new_approval) for site in "ABC")])


def test_added_site_needs_one_confirmation_of_a_shared_roster_code(deployment):
    deployment.run_study("ABC")
    deployment.federation.invite_sites(["D"])
    questions, shown_texts = {site: [] for site in "ABCD"}, []

    def build_interactive_approval(site):
        return ApprovalOptions(
            confirm_prompt=lambda text: not questions[site].append(text),
            show_text=shown_texts.append,
        )

    futures = [
        deployment.start_server(new=True),
        *(deployment.start_client(site, build_interactive_approval(site)) for site in "ABC"),
    ]
    wait_until(lambda: len(deployment.runner._grid.get_connected_nodes()) == 3)
    wait_for_all([*futures, deployment.start_client("D", build_interactive_approval("D"))])

    assert [len(questions[site]) for site in "ABC"] == [1, 1, 1]
    codes = re.findall(r"Roster code (\S+)", "".join(shown_texts))
    assert len(codes) == 4 and len(set(codes)) == 1
    assert list(deployment.runner.outcome.validated_plan.sites) == list("ABCD")
