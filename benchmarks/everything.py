"""Time every feature through its command. Data is synthetic, except with --data.

Name some sections to run only those. A unit is one float32 product of two 2048-square matrices.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
SERVER, CLIENT = (Path(sys.executable).with_name(f"lgmf-{role}") for role in ("server", "client"))
UNIT_SCRIPT = """
import timeit, statistics, torch
a = torch.randn(2048, 2048)
print(statistics.median(timeit.repeat(lambda: a @ a, number=1, repeat=15)))
"""
COHORTS = {"small": (5, 300), "large": (18, 3000)}


def time_command(*command):
    """Run a command, and return its wall time in seconds, peak memory in GB and stdout."""
    start_time = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1e6, output


def print_timing(name, seconds, gigabytes, note=""):
    print(f"{name:44}{seconds:8.2f} s{gigabytes:7.2f} GB  {note}", flush=True)


def report_command(name, *command):
    print_timing(name, *time_command(*command)[:2])


def report_simulation(name, unit_seconds, *options):
    seconds, gigabytes, _ = time_command(SERVER, "simulate", "--out", "out", *options)
    metrics = json.loads(Path("out/metrics.json").read_text())
    round_seconds, megabytes_sent = metrics["seconds_per_round"], metrics["bytes_per_site"] / 1e6
    round_units = round_seconds / unit_seconds
    rounds = f"{metrics['rounds']} rounds of {round_seconds:.2f} s ({round_units:.1f} units)"
    note = f"{seconds / unit_seconds:.0f} units, {rounds}"
    print_timing(name, seconds, gigabytes, f"{note}, {megabytes_sent:.0f} MB from each site")
    return round_seconds, seconds


def prepare_cohort(site_count, subject_count):
    """Write a cohort once, and read it once so that later runs find it cached."""
    directory = Path(f"cohort-{site_count}-{subject_count}")
    if not directory.exists():
        size_options = ("--sites", site_count, "--subjects", subject_count, "--seed", 7)
        time_command(SERVER, "synthesise", directory, *size_options)
        fast_options = ("--model", "linear", "--rounds", 1, "--study", write_unmasked_study())
        time_command(SERVER, "simulate", "--data", directory, "--out", "out", *fast_options)
    return directory


def write_unmasked_study():
    Path("unmasked.yaml").write_text("privacy: {secure_aggregation: false}")
    return "unmasked.yaml"


def run_script(name, *options):
    print(time_command(sys.executable, BENCHMARK_DIRECTORY / name, *options)[2], end="", flush=True)


def benchmark_demo(unit_seconds):
    for program in (SERVER, CLIENT):
        print_timing(
            f"{program.name} --help", *min(time_command(program, "--help")[:2] for _ in range(3))
        )
    masked_seconds, _ = report_simulation("demo", unit_seconds)
    unmasked_seconds, _ = report_simulation(
        "demo without secure aggregation", unit_seconds, "--study", write_unmasked_study()
    )
    print(f"Secure aggregation adds {masked_seconds - unmasked_seconds:.2f} s to a round.")
    report_simulation("demo, private", unit_seconds, "--epsilon", 8)
    seconds, gigabytes, output = time_command(sys.executable, BENCHMARK_DIRECTORY / "plain_lgmf.py")
    baseline_seconds = json.loads(output)["seconds_per_round"]
    ratio = baseline_seconds / masked_seconds
    note = f"steps of {baseline_seconds:.2f} s, {ratio:.1f} times the demo's round"
    print_timing("plain pooled PyTorch", seconds, gigabytes, note)


def benchmark_models(unit_seconds):
    for size, shape in COHORTS.items():
        data_options = ("--data", prepare_cohort(*shape))
        for model in ("lgmf", "linear", "tagcn", "gcn", "gat", "gin"):
            report_simulation(
                f"{model}, {size}", unit_seconds, *data_options, "--model", model, "--rounds", 10
            )
        report_simulation(f"private, {size}", unit_seconds, *data_options, "--epsilon", 8)
        private_gnn_options = ("--epsilon", 8, "--model", "tagcn", "--rounds", 3)
        report_simulation(
            f"private tagcn, {size}", unit_seconds, *data_options, *private_gnn_options
        )


def benchmark_studies(unit_seconds):
    for size, shape in COHORTS.items():
        common_options = ("--data", prepare_cohort(*shape), "--rounds", 5)
        comparison_options = ("--split", "holdout", "--out", f"comparison-{size}")
        report_command(f"compare, {size}", SERVER, "compare", *common_options, *comparison_options)
        report_command(f"audit, {size}", SERVER, "audit", *common_options, "--repeats", 2)


def benchmark_commands(unit_seconds):
    for size, (site_count, subject_count) in COHORTS.items():
        directory = Path(f"federation-{size}")
        names = ",".join(f"s{index}" for index in range(site_count))
        init_options = ("--address", "localhost:9000", "--sites", names)
        report_command(f"init, {size}", SERVER, "init", directory, *init_options)
        report_command(f"invite, {size}", SERVER, "invite", directory, "late")
        report_command(f"revoke, {size}", SERVER, "revoke", directory, "late")
        report_command(f"status, {size}", SERVER, "status", directory)
        invite = next(directory.rglob("s0.*"))
        terms_options = ("--home", f"home-{size}", "--study", directory / "study.yaml")
        report_command(f"terms, {size}", CLIENT, "terms", invite, *terms_options)
        report_command(
            f"forecast, {size}", SERVER, "forecast", *[subject_count // site_count] * site_count
        )
        site_options = ("--sites", 1, "--subjects", subject_count // 3, "--seed", 7)
        report_command(
            f"synthesise, {subject_count // 3} people", SERVER, "synthesise", size, *site_options
        )
        time_command(
            SERVER, "simulate", "--data", prepare_cohort(*COHORTS["small"]), "--out", "out"
        )
        model = ("--model", "out/model.safetensors", "--out", f"evaluation-{size}")
        site_directory = Path(size, "site-01").rename(f"hospital-{size}")
        report_command("evaluate, on those", CLIENT, "evaluate", site_directory, *model)


def benchmark_interface(unit_seconds):
    for size, (site_count, subject_count) in COHORTS.items():
        for epsilon in ("off", 8):
            print(f"{size}, epsilon {epsilon}")
            size_options = ("--sites", site_count, "--subjects", subject_count)
            run_script("interface.py", *size_options, "--epsilon", epsilon)


def benchmark_scaling(unit_seconds):
    small_seconds, large_seconds = (
        report_simulation(
            f"{site_count} sites of 10",
            unit_seconds,
            "--data",
            prepare_cohort(site_count, 10 * site_count),
        )[1]
        for site_count in (24, 100)
    )
    print(f"100 sites take {large_seconds / small_seconds:.1f} times as long as 24.")
    report_simulation("6 sites, 6,000 subjects", unit_seconds, "--data", prepare_cohort(6, 6000))


def benchmark_regions(unit_seconds):
    for region_count, epsilon in [(1000, "off"), (1000, 8), (1500, "off")]:
        shape = ("--sites", 1, "--subjects", 160, "--regions", region_count, "--epsilon", epsilon)
        command = (sys.executable, BENCHMARK_DIRECTORY / "interface.py", "--study-only", *shape)
        report_command(f"{region_count} regions, 160 people, epsilon {epsilon}", *command)


def benchmark_folds(data_directory, unit_seconds):
    """The first run also reads the files, and the second finds them cached."""
    report_simulation("a private hold-out", unit_seconds, "--data", data_directory, "--epsilon", 8)
    report_simulation("five folds", unit_seconds, "--data", data_directory, "--split", "cv")


def benchmark_operations(unit_seconds):
    run_script("operations.py")


def benchmark_extract(unit_seconds):
    run_script("extraction.py")


def benchmark_check(unit_seconds):
    for subject_count in (50, 1000):
        run_script("loading.py", "--subjects", subject_count)


def benchmark_predict(unit_seconds):
    run_script("prediction.py")


def benchmark_report(unit_seconds):
    run_script("reporting.py")


def benchmark_network(unit_seconds):
    run_script("network_overhead.py")


SECTIONS = {
    "demo": benchmark_demo,
    "operations": benchmark_operations,
    "models": benchmark_models,
    "studies": benchmark_studies,
    "scaling": benchmark_scaling,
    "regions": benchmark_regions,
    "interface": benchmark_interface,
    "commands": benchmark_commands,
    "check": benchmark_check,
    "extract": benchmark_extract,
    "predict": benchmark_predict,
    "report": benchmark_report,
    "network": benchmark_network,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--data", type=Path, metavar="DIR", help="adds the section `folds`")
    arguments = parser.parse_args()
    if arguments.data:
        SECTIONS["folds"] = partial(benchmark_folds, arguments.data.resolve())
    names = arguments.sections or list(SECTIONS)
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"unknown section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        os.environ["LGMF_CACHE"] = str(Path(temporary_directory) / "cache")
        unit_seconds = float(time_command(sys.executable, "-c", UNIT_SCRIPT)[2])
        print(f"One unit is {unit_seconds:.3f} s. The load average is {os.getloadavg()[0]:.1f}.")
        for name in names:
            print(f"\n{name}")
            SECTIONS[name](unit_seconds)


if __name__ == "__main__":
    main()
