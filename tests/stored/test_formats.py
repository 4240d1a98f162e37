"""Files that a release wrote keep their meaning. Never regenerate them; migrate instead."""

import shutil
from pathlib import Path

from lgmf_client.enforcement.ledger import Ledger
from lgmf_core.privacy.secure_aggregation.identity import Identity
from lgmf_core.protocol.messages import GlobalStatisticsSums
from lgmf_server.aggregation.journal import Journal

STORED_DIRECTORY = Path(__file__).parent


def test_format_1_ledger_keeps_its_entries(tmp_path):
    ledger = Ledger(Path(shutil.copy(STORED_DIRECTORY / "ledger-1.sqlite", tmp_path)))
    assert ledger.get_total_spent() == 0.75


def test_format_1_journal_keeps_its_plan_and_aggregates(tmp_path):
    journal = Journal(Path(shutil.copy(STORED_DIRECTORY / "journal-1.sqlite", tmp_path)))
    assert journal.read_plan().plan.layout.sites == ("A", "B", "C")
    sums = GlobalStatisticsSums.from_bytes(journal.read_reply("final/reference"))
    assert list(sums.label_counts) == [30, 30]


def test_identity_seed_derives_the_same_keys():
    assert (
        Identity(bytes(range(32))).build_public_identity("A").fingerprint
        == "13ce-67d0-f3a4-4616-716d-c2d8-ac28-0b43"
    )
