"""The site's Flower ClientApp.

Every message is a query. `SiteRequestHandler` enforces the site's policy, dispatches the query to
its function in `handlers/`, and noises, masks and signs the reply. A training round runs

    handle_message → SiteRequestHandler.handle_request → handlers.train.handle_train → Trainer.train

or, under differential privacy, `handle_dp_train` and `Trainer.sum_clipped_gradients`.

`lgmf-client join` and the simulator use `create_client_app`. `app` is for Flower's own SuperNode.
"""

import secrets
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp import ClientApp

from lgmf_client.dataset import LocalDataset
from lgmf_client.enforcement.key_pins import pin_partner_keys, read_key_pins
from lgmf_client.enforcement.policy import Policy
from lgmf_client.enforcement.request_handler import SiteRequestHandler
from lgmf_client.enforcement.site_keys import SiteKeys
from lgmf_core.privacy.secure_aggregation.identity import KEY_BYTES
from lgmf_core.protocol import envelope
from lgmf_core.protocol.plan import Plan
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.storage import make_private_directory
from lgmf_core.transport.routes import IDENTITY_ACTION


def create_client_app(handler: SiteRequestHandler) -> ClientApp:
    """Return a ClientApp that passes every query to `handler`."""
    client_app = ClientApp()

    @client_app.query()
    def handle_message(message: Message, _: Context) -> Message:
        request = envelope.get_message_part(message, "request")
        stage_config = envelope.get_message_part(message, "stage_config")
        response = handler.handle_request(request, stage_config)
        return Message(envelope.build_content(response=response), reply_to=message)

    return client_app


# A SuperNode starts a process for each message, and keeps `context.state` in memory between them.
# Its node config gives `name`, `data` and `home`. The policy is `home`/policy.yaml.
app = ClientApp()


@app.query(IDENTITY_ACTION)
def send_public_identity(message: Message, context: Context) -> Message:
    handler = _create_supernode_handler(context)
    identity = handler.identity.build_public_identity(handler.name).model_dump_json().encode()
    return Message(envelope.build_content(identity=identity), reply_to=message)


@app.query()
def handle_supernode_message(message: Message, context: Context) -> Message:
    # Caching the stage config saves requesting it again for every message.
    if envelope.get_message_part(message, "stage_config"):
        context.state["lgmf"] = message.content["lgmf"]
    elif "lgmf" in context.state:
        cached_config = context.state.config_records["lgmf"]["stage_config"]
        message.content.config_records["lgmf"]["stage_config"] = cached_config
    return create_client_app(_create_supernode_handler(context))(message, context)


def _create_supernode_handler(context: Context) -> SiteRequestHandler:
    try:
        name, data, home = (str(context.node_config[key]) for key in ("name", "data", "home"))
    except KeyError as missing_key:
        raise LgmfError(f"The SuperNode's --node-config has no {missing_key}. Add it.") from None
    state_directory = Path(home)
    make_private_directory(state_directory)
    policy = Policy.from_state_directory(state_directory)

    def approve_plan(plan: Plan) -> None:
        partners = [partner for partner in plan.public_identities if partner.name != name]
        pins_path = state_directory / "federations" / "supernode.json"
        policy.check_partners(partners, read_key_pins(pins_path))
        pin_partner_keys(partners, pins_path, policy.partners)

    dataset = LocalDataset.from_directory(Path(data), name)
    identity = SiteKeys.load_or_create(state_directory / "keys" / "supernode.key").identity
    if "key" not in context.state:
        context.state["key"] = ConfigRecord({"secret": secrets.token_bytes(KEY_BYTES)})
    secret = context.state.config_records["key"]["secret"]
    assert isinstance(secret, bytes)
    return SiteRequestHandler(
        name, dataset, identity, policy, state_directory, approve_plan, exchange_secret=secret
    )
