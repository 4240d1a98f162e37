"""The network definitions that client and server share: routes, invites and chunking."""
