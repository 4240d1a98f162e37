"""The client's network layer: enrolment, the outbound HTTPS connection and the message loop."""
