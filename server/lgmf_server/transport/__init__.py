"""The coordinator's network layer: enrolment, TLS and Flower's Fleet API."""

DEFAULT_INVITE_DAYS = 14.0
