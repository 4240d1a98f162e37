from lgmf_server.simulation.staging import stage_results


def test_staging_replaces_previous_results_and_keeps_user_files(tmp_path):
    def write_tables(*names, append=False):
        with stage_results(tmp_path, append=append) as staging_directory:
            (staging_directory / "tables").mkdir()
            for name in names:
                (staging_directory / "tables" / name).touch()
        return sorted(path.name for path in (tmp_path / "tables").iterdir())

    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "mine.csv").touch()
    write_tables("effects.csv")
    assert write_tables("permutations.csv", append=True) == [
        "effects.csv",
        "mine.csv",
        "permutations.csv",
    ]
    assert write_tables("participants.csv") == ["mine.csv", "participants.csv"]
