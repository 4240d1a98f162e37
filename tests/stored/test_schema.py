"""The stored names and order of every format's fields, and every message kind, are pinned.

To rename a stored field, keep its stored name with `Annotated[T, Field(alias="old")]`. Any other
change to an existing entry of schema.json needs a new format version and a migration.
"""

import json
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from lgmf_client.enforcement.audit_log import AuditLogEntry
from lgmf_client.enforcement.cohort_snapshot import CohortSnapshot
from lgmf_client.enforcement.consent import ConsentRecord
from lgmf_client.enforcement.key_pins import KeyPins
from lgmf_client.enforcement.participation import ParticipationRecord
from lgmf_client.enforcement.site_keys import SiteKeys
from lgmf_client.prediction.recalibration import Recalibration
from lgmf_core.cohort.training_fingerprints import TrainingFingerprints
from lgmf_core.protocol.messages import QUERY_TYPES, AggregateQuery
from lgmf_core.study import Study
from lgmf_core.trained import TrainedModel
from lgmf_core.transport.invite import Invite
from lgmf_server.aggregation.planning import ValidatedPlan
from lgmf_server.simulation.staging import ResultsManifest
from lgmf_server.transport.site_registry import SiteRegistry
from lgmf_server.transport.status import CoordinatorStatus
from lgmf_server.transport.studies import StudyRecord

FORMATS = {
    "model": TrainedModel,
    "plan": ValidatedPlan,
    "audit log": AuditLogEntry,
    "consent": ConsentRecord,
    "participation": ParticipationRecord,
    "cohort snapshot": CohortSnapshot,
    "key pins": KeyPins,
    "site keys": SiteKeys,
    "recalibration": Recalibration,
    "scan fingerprints": TrainingFingerprints,
    "invite": Invite,
    "site registry": SiteRegistry,
    "status": CoordinatorStatus,
    "study record": StudyRecord,
    "written files": ResultsManifest,
}


def list_stored_names(annotation, prefix=""):
    if annotation is Study:  # Its fields are documented YAML keys.
        return
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            assert not field.alias or annotation.model_config.get("serialize_by_alias")
            path = prefix + (field.alias or name)
            yield path
            yield from list_stored_names(field.annotation, f"{path}.")
    else:
        for argument in get_args(getattr(annotation, "__value__", annotation)):
            yield from list_stored_names(argument, prefix)


def test_stored_names_match_the_pinned_schema():
    # The journal stores the reply to each aggregate query, and the audit log every kind.
    replies = {
        f"query {kind}": query.get_reply_type() if issubclass(query, AggregateQuery) else None
        for kind, query in QUERY_TYPES.items()
        if query.__module__ == AggregateQuery.__module__
    }
    schema = {name: " ".join(list_stored_names(cls)) for name, cls in (FORMATS | replies).items()}
    assert schema == json.loads(Path(__file__).with_name("schema.json").read_text())
