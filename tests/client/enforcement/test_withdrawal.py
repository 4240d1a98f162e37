"""A withdrawn person contributes nothing further and is erased, while the study continues."""

import shutil
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest

import toy
from lgmf_client.cli import main as client_main
from lgmf_client.dataset import LocalDataset
from lgmf_client.enforcement.policy import Policy
from lgmf_client.enforcement.request_handler import SiteRequestHandler
from lgmf_client.prediction import Predictor
from lgmf_core.cohort.reading import read_site
from lgmf_core.cohort.writing import write_site
from lgmf_core.features.splits import split_subjects
from lgmf_core.privacy.secure_aggregation import fixed_point
from lgmf_core.protocol import envelope, messages
from lgmf_core.protocol.plan import StageConfig
from lgmf_server.server_app import StudyCoordinator
from lgmf_server.simulation import simulator
from manual_coordinator import (
    IDENTITIES,
    SITE_NAME,
    SITES,
    build_plan,
    exchange_keys,
    request_contribution,
    send_query,
    send_request,
    serialise_stage_config,
)

SITE_DATA = SITES[SITE_NAME]
WITHDRAWN_ID, OTHER_ID = SITE_DATA.participants.index[[3, 4]]


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LGMF_CACHE", str(tmp_path / "cache"))
    (tmp_path / "home" / "keys").mkdir(parents=True)
    write_site(SITE_DATA, tmp_path / SITE_NAME)
    return tmp_path / SITE_NAME


def append_setting(directory, line=f"withdrawn: [{WITHDRAWN_ID}]"):
    with (directory / "site.yaml").open("a") as file:
        file.write(f"{line}\n")


def delete_source_data(directory):
    for path in directory.rglob(f"{WITHDRAWN_ID}.*"):
        path.unlink()
    table = pd.read_csv(directory / "participants.tsv", sep="\t", dtype=str, index_col=0)
    table.loc[WITHDRAWN_ID] = None
    table.to_csv(directory / "participants.tsv", sep="\t")


def start_site(directory, name=SITE_NAME):
    dataset, policy = (
        LocalDataset.from_directory(directory, name),
        Policy(allow_non_private=True, allow_unmasked=True),
    )
    return SiteRequestHandler(name, dataset, IDENTITIES[name], policy, directory.parent / "home")


def list_files_containing(directory, content):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return [path.name for path in paths if content in path.read_bytes()]


def get_split_table(site, plan):
    subjects = site.dataset.get_subjects(plan)
    splits = {fold.name: split_subjects(subjects, plan.study, fold) for fold in plan.folds}
    columns = {name: split.inner_folds - split.test_mask for name, split in splits.items()}
    return pd.DataFrame(columns, subjects.table.index)


@pytest.mark.parametrize("changes", [{}, {"privacy__epsilon": "off", "evaluation__split": "cv"}])
def test_withdrawal_changes_no_other_split_and_survives_deletion_of_the_files(
    data_directory, changes
):
    plan, site = build_plan(**changes), start_site(data_directory)
    exchange_keys(site, plan)
    expected = get_split_table(site, plan).drop(WITHDRAWN_ID)
    listed_ids = dict(site.dataset.listed_ids)
    append_setting(data_directory)
    exchange_keys(site, plan)
    assert get_split_table(site, plan).equals(expected)
    delete_source_data(data_directory)
    restarted_site = start_site(data_directory)
    exchange_keys(restarted_site, plan)
    assert get_split_table(restarted_site, plan).equals(expected)
    assert restarted_site.dataset.listed_ids == listed_ids
    assert read_site(data_directory).public_subject_count == len(SITE_DATA)


@pytest.mark.parametrize(
    ("setting", "expected_text"),
    [
        ("", f"began ({WITHDRAWN_ID})"),
        (f"withdrawn: {WITHDRAWN_ID}\nexclude: [{OTHER_ID}]", f"began ({OTHER_ID})"),
        (f"withdrawn: {WITHDRAWN_ID}\nexclude: [{WITHDRAWN_ID}]", "data has changed"),
        (f"withdrawn: [{WITHDRAWN_ID}, sub-typo]", "withdraws sub-typo, who is not in this table"),
    ],
    ids=["person returns", "another is excluded", "public count changes", "misspelt"],
)
def test_any_other_change_stops_the_site(data_directory, caplog, setting, expected_text):
    plan, original_settings = build_plan(), (data_directory / "site.yaml").read_text()
    exchange_keys(site := start_site(data_directory), plan)
    append_setting(data_directory)
    exchange_keys(site, plan)
    (data_directory / "site.yaml").write_text(original_settings + setting)
    response = send_query(start_site(data_directory), plan, messages.DeliveryQuery())
    assert response.refusal == envelope.Refusal(reason="failed")
    assert expected_text in caplog.text


def test_next_reply_of_a_running_site_omits_the_person(data_directory):
    plan = build_plan(
        privacy__epsilon="off", privacy__secure_aggregation=False, evaluation__split="none"
    )
    site, query = start_site(data_directory), messages.GlobalStatisticsQuery()

    def count_training_subjects(sequence_number):
        contribution = request_contribution(site, plan, sequence_number, query=query).contribution
        values = fixed_point.decode_words(contribution.words, query.encoding)
        reply = contribution.reply_schema.unflatten_reply(query.get_reply_type(), values)
        return reply.label_counts.sum()

    assert count_training_subjects(1) == len(SITE_DATA)
    append_setting(data_directory)
    assert count_training_subjects(2) == len(SITE_DATA) - 1


@pytest.mark.parametrize("is_withdrawn", [False, True])
def test_cached_stage_config_does_not_reveal_a_withdrawal(data_directory, is_withdrawn):
    plan, site = build_plan(), start_site(data_directory)
    exchange_keys(site, plan)
    if is_withdrawn:
        append_setting(data_directory)
    query = messages.DeliveryQuery(is_final=False)
    for config_digest in ("unknown", envelope.compute_digest(serialise_stage_config(plan)).hex()):
        assert send_request(site, query, config_digest).refusal.reason == "missing config"


def test_seed_query_in_a_new_stage_does_not_reveal_a_withdrawal(data_directory):
    plan, site = build_plan(), start_site(data_directory)
    exchange_keys(site, plan)
    append_setting(data_directory)
    query = messages.MaskSeedQuery(request_digest="0" * 64)
    for config_bytes in (StageConfig(plan=plan).to_bytes(), serialise_stage_config(plan)):
        config_digest = envelope.compute_digest(config_bytes).hex()
        response = send_request(site, query, config_digest, config_bytes)
        assert response.refusal.reason == "out of sync"


@pytest.mark.parametrize(("epsilon", "is_resumed"), [(8, True), ("off", False)])
def test_study_without_a_snapshot_resumes_only_if_no_split_can_change(
    data_directory, epsilon, is_resumed
):
    plan = build_plan(privacy__epsilon=epsilon)
    exchange_keys(start_site(data_directory), plan)
    shutil.rmtree(data_directory.parent / "home" / "cohorts")  # Version 0.2 wrote none.
    append_setting(data_directory)
    response = send_query(start_site(data_directory), plan, messages.DeliveryQuery())
    assert (response.refusal is None) == is_resumed


def run_study(data_directory, epsilon, before_request=lambda kind: None):
    study = toy.make_study(privacy__epsilon=epsilon, model__name="linear")
    sites = dict(list(SITES.items())[:3])
    nodes, outcomes = simulator.create_simulated_sites(study, toy.make_loaders(sites)), []
    node_id, simulated_site = next(iter(nodes.items()))
    nodes[node_id] = replace_with_real_site(simulated_site, data_directory)

    def intercept(requests, send_request):
        content = envelope.get_message_part(requests[0], "request") if requests else b""
        before_request(content and envelope.Request.from_bytes(content).kind)
        return send_request(requests)

    identities = simulator.get_public_identities(nodes)
    with simulator.open_local_grid(nodes) as grid:
        coordinator = StudyCoordinator(study, identities, None, on_outcome=outcomes.append)
        coordinator.run(toy.InterceptingGrid(grid, intercept))
    return outcomes[0]


def replace_with_real_site(simulated_site, data_directory):
    """Give a simulated site a data directory, a state directory and the real `save_results`."""
    site = replace(
        simulated_site,
        dataset=LocalDataset.from_directory(data_directory, SITE_NAME),
        state_directory=data_directory.parent / "home",
    )
    site.save_results = partial(SiteRequestHandler.save_results, site)
    return site


@pytest.mark.parametrize(("epsilon", "kind"), [(8, "SumClippedErrors"), ("off", "SumRidge")])
def test_running_study_finishes_and_no_copy_of_the_person_remains(data_directory, epsilon, kind):
    root, kinds = data_directory.parent, []
    scan_bytes = next(iter(read_site(data_directory).series.values()))[3].tobytes()

    def withdraw_in_mid_training(request_kind):
        kinds.append(request_kind)
        if request_kind == kind and kinds.count(kind) == 2:
            assert list_files_containing(root / "cache", scan_bytes)
            assert list_files_containing(root / "home", WITHDRAWN_ID.encode())
            append_setting(data_directory)

    outcome = run_study(data_directory, epsilon, withdraw_in_mid_training)
    assert kinds.count(kind) > 2 and "Muster" not in kinds[kinds.index(kind) :]
    assert outcome.plan.subject_counts[0] == len(SITE_DATA)
    assert (root / "home" / "latest" / "predictions.csv").exists()
    assert not list_files_containing(root / "cache", scan_bytes)
    assert not list_files_containing(root / "home", WITHDRAWN_ID.encode())


def test_withdrawal_after_the_study_erases_results_and_past_cases(data_directory, capsys):
    root, model = data_directory.parent, run_study(data_directory, 8).model
    predictions = pd.read_csv(root / "home/latest/predictions.csv", dtype=str, index_col=0)
    tested_id = predictions.index[0]
    trained_id = SITE_DATA.participants.index.difference(predictions.index)[0]
    predictor = Predictor(model, data_directory)
    patients = replace(SITES[list(SITES)[4]], name=SITE_NAME)
    before = predictor.predict(patients)
    assert {tested_id, trained_id} <= list_similar_case_ids(before)

    command = ["withdraw", "--data", str(data_directory), "--home", str(root / "home")]
    assert client_main(command) == 1
    append_setting(data_directory, f"withdrawn: [{tested_id.upper()}, {trained_id[4:]}]")
    assert client_main(command) == 0

    assert capsys.readouterr().out.count("Erased from") == 3
    assert not list(root.glob("cache/sites/*.fitted"))
    for participant_id in (tested_id, trained_id):
        assert not list_files_containing(root / "home", participant_id.encode())
    remaining = pd.read_csv(root / "home/latest/predictions.csv", dtype=str, index_col=0)
    assert remaining.equals(predictions.drop(tested_id))
    after = predictor.predict(patients)
    assert after.case_count == before.case_count - 2
    assert not {tested_id, trained_id} & list_similar_case_ids(after)


def list_similar_case_ids(predictions):
    return {
        case.participant_id for patient in predictions.patients for case in patient.similar_cases
    }
