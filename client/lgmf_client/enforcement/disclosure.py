"""Describe a study's terms, in language that an ethics board can read without a glossary."""

import textwrap
from collections.abc import Iterator

from lgmf_client.enforcement.policy import Policy
from lgmf_client.enforcement.terms import StudyTerms
from lgmf_core.privacy.accounting import compute_epsilon
from lgmf_core.protocol import messages
from lgmf_core.protocol.forecast import build_forecast
from lgmf_core.protocol.plan import Plan
from lgmf_core.protocol.study_scope import list_allowed_queries
from lgmf_core.study import Split, Study
from lgmf_core.support.errors import RefusedError

type Sections = dict[str, list[str]]  # Bullet points by heading.

DEFAULT_COLUMNS = ("participant_id", "diagnosis", "age", "sex", "education", "mean_fd", "scanner")
COLUMN_DESCRIPTIONS = {
    "participant_id": "identifier",
    "education": "years of education",
    "mean_fd": "head motion during the scan",
    "fold": "the assigned test group",
}
STATEMENT_LABELS = {
    "purpose": "Purpose",
    "investigator": "Investigator",
    "contact": "Contact",
    "retention": "Retention period",
}
ANALYSIS_DESCRIPTIONS = {
    "classification": "A computer model learns to tell the two groups apart by their brain scans.",
    "participants": "A table describes each group's size, age, sex and other characteristics.",
    "effects": "Tables show how the two groups' brains differ on average.",
}
# The aggregates that have a separate entry for each site.
PER_SITE_QUERIES = {
    messages.SharedScanCountQuery: "its number of scans that another site also holds",
    messages.SiteComparisonQuery: "whether and how its data contradicts the other sites'",
    messages.BatchLabelCountQuery: "its number of participants in each group, by scanner",
    messages.OutlierCountQuery: "its number of unusual scans",
    messages.EmbeddingMomentsQuery: "sums that show how its scans differ from the other sites'",
}
SPLIT_DESCRIPTIONS = {
    Split.HOLDOUT: "A fifth of the participants are set aside to test it.",
    Split.CV: "It is trained repeatedly, and tested each time on other participants.",
    Split.LOSO: "It is trained repeatedly, and tested each time on a site that was left out.",
    Split.EXTERNAL: "One site is set aside to test it.",
    Split.NONE: "All participants train it, and it is not tested.",
}


def build_disclosure(
    terms: StudyTerms, site_name: str, policy: Policy, spent_mu_squared: float
) -> Sections:
    """Describe what the study reads, sends and costs, given the μ² of the site's other studies."""
    plan = terms.plan
    sections = {
        f"Study {plan.study.name!r}": list(_describe_statements(plan.study)),
        "What will be done": list(_describe_analyses(plan)),
        "What will be read": list(_describe_inputs(plan)),
        "What will leave this site": list(_describe_outputs(plan, policy)),
        "What stays": [
            "Scans, participants' records and identifiers, and each person's own result stay at "
            "this site, under its own rules of retention."
        ],
        "Privacy": list(_describe_privacy(plan, policy, spent_mu_squared)),
        "If a participant withdraws": list(_describe_withdrawal(plan)),
        **build_roster_section(terms),
    }
    try:
        policy.check_plan(plan, site_name, spent_mu_squared=spent_mu_squared)
    except RefusedError as error:
        sections["Outside the policy"] = [f"Under its policy, this site will refuse it: {error}"]
    return sections


def build_roster_section(terms: StudyTerms) -> Sections:
    """List each site's fingerprint, then the roster code."""
    code_text = (
        f"Roster code {terms.roster_code}. It proves that the partners are real if every site sees "
        "the same: compare it with the other administrators in one call, and not through the "
        "coordinator."
        if terms.roster_code
        else "Once every site has enrolled, and before any data is used, each is shown a roster "
        "code. The administrators compare it, to confirm that the partners are real."
    )
    site_lines = [f"{name}  {key or '(not yet enrolled)'}" for name, key in terms.sites.items()]
    return {"Sites": [*site_lines, code_text]}


def format_sections(sections: Sections) -> str:
    """Format for a terminal, without the control characters that a coordinator could inject."""
    lines = []
    for heading, items in sections.items():
        lines += ["", heading]
        for item in items:
            printable_text = "".join(filter(str.isprintable, item))
            lines += textwrap.wrap(
                printable_text,
                96,
                initial_indent="  - ",
                subsequent_indent="    ",
                break_on_hyphens=False,
            )
    return "\n".join([*lines, ""])


def _describe_statements(study: Study) -> Iterator[str]:
    for key, label in STATEMENT_LABELS.items():
        yield f"{label}: {getattr(study, key) or 'NOT STATED. Ask the coordinator to add it.'}"


def _describe_analyses(plan: Plan) -> Iterator[str]:
    study, task = plan.study, plan.study.task
    yield (
        f"The study compares participants whose {task.column} is “{task.positive_name}” with those "
        f"whose {task.column} is “{task.negative_name}”. It uses existing records only."
    )
    for analysis in study.analyses:
        split_text = f" {SPLIT_DESCRIPTIONS[study.evaluation.split]}"
        yield ANALYSIS_DESCRIPTIONS[analysis] + split_text * (analysis == "classification")
    yield "The coordinator and every site receive the results."


def _describe_privacy(plan: Plan, policy: Policy, spent_mu_squared: float) -> Iterator[str]:
    if not plan.budget:
        yield (
            "This study is NOT differentially private: no random noise hides a person in its "
            "results. The model will reveal who took part to anyone who has it and a person's scan."
        )
        yield (
            "Masks alone cannot protect a person from a dishonest coordinator. By choosing its "
            "questions, or repeating one without this site, the coordinator can recover this "
            "site's sums and one person's measurements and diagnosis. Take part only if you would "
            "trust the coordinator with the records themselves."
        )
        yield "The site's lifetime limit on privacy loss no longer holds after such a study."
        return
    count, delta = plan.model_count, plan.study.privacy.delta
    study_mu_squared = plan.budget * count
    breakdown = f", for {count} models at ε = {plan.study.epsilon:g} each" if count > 1 else ""
    yield (
        "Differentially private: random noise is added to every sum, which limits how much the "
        "results can show of any one person's record. The number ε (epsilon) is that limit, and "
        "smaller is safer. δ (delta) is roughly the chance that the limit does not hold."
    )
    yield (
        f"In total ε = {compute_epsilon(study_mu_squared, delta=delta):.3g} at δ = 1 in "
        f"{1 / delta:,.0f}{breakdown}."
    )
    yield (
        "Each study of the same people adds to their privacy loss, so this site sets a lifetime "
        f"budget. {policy.explain_composition()}"
    )
    yield f"Now: {policy.describe_budget(spent_mu_squared)}"
    yield f"After this study: {policy.describe_budget(spent_mu_squared + study_mu_squared)}"
    if forecast := build_forecast(plan):
        yield (
            "The noise costs accuracy, so the study needs enough participants for its joint, or "
            "global, model to improve on a local baseline, which one site trains alone. "
            f"{forecast.text}"
        )


def _describe_withdrawal(plan: Plan) -> Iterator[str]:
    yield (
        "The site can withdraw a person at any time, during the study too, and the study "
        "continues. From then on their record adds to no sum and is not used to assess other "
        "patients. The program erases its working copies of their data, their own result and the "
        "digital fingerprint of their scan. The site itself deletes its original files and backups."
    )
    yield (
        "Withdrawal cannot undo what has already left the site. Their part of earlier sums, and of "
        "the model and the report that are built on those sums, cannot be taken out. Only a new "
        "study gives results without them."
    )
    yield (
        "They remain in the site's stated number of participants, so that it does not announce a "
        "withdrawal. "
        + (
            "The limit ε continues to protect what they had contributed."
            if plan.budget
            else "But by comparing sums from before and after, the coordinator can notice the "
            "withdrawal and work out what that person had contributed."
        )
    )


def _describe_inputs(plan: Plan) -> Iterator[str]:
    study, evaluation = plan.requested_study, plan.requested_study.evaluation
    columns = [*DEFAULT_COLUMNS, study.task.column, *study.reported_columns, evaluation.severity]
    columns += ["fold"] * (evaluation.split == Split.CV)
    names = dict.fromkeys(COLUMN_DESCRIPTIONS.get(name, name) for name in columns if name)
    yield f"From each participant's record, where the site has them: {', '.join(names)}."
    atlas_text = f", for the brain atlases {', '.join(study.data.atlases)}"
    yield (
        "The activity of each brain region in a resting functional MRI scan"
        f"{atlas_text * bool(study.data.atlases)}."
    )
    if study.data.anatomy != "off":
        yield "Measures of brain anatomy, such as the volume of each region, if the site has them."
    if plan.study.has_brain_age:
        yield "Slices of each participant's structural (T1) MRI image."


def _describe_outputs(plan: Plan, policy: Policy) -> Iterator[str]:
    yield (
        "Openly: the site's name and public keys, its number of participants, and the layout of "
        "its files, such as the names of brain regions and columns and how the scans were cleaned."
    )
    sums_text = "Sums over the site's participants of brain measures, diagnoses and model results"
    noise_text = ", with random noise added" * bool(plan.budget)
    yield f"{sums_text}{noise_text}. " + (
        "Each is masked, which is a form of encryption: the coordinator can read only the total of "
        f"at least {plan.quorum} of the {plan.site_count} sites."
        if plan.is_masked
        else "They are NOT masked: the coordinator reads this site's own sums."
    )
    query_types = list_allowed_queries(plan.privacy_mode)
    exceptions = [text for key, text in PER_SITE_QUERIES.items() if key in query_types]
    if external_site := plan.study.evaluation.external_site:
        exceptions.append(f"the test results, which are those of {external_site} alone")
    if exceptions:
        yield f"The coordinator can read these for one site{noise_text}: {'; '.join(exceptions)}."
    if messages.ScanFilterQuery in query_types:
        yield (
            "Digital fingerprints of the scans, merged, which find a person who is at two sites. "
            "Someone who has a person's scan can tell from them that the person takes part."
        )
    if policy.allows_site_results(plan):
        yield "Openly, as its policy allows: this site's own test result and group differences."
