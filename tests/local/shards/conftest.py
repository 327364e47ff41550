from support.sharding import client, here, nannies_stay, shared  # noqa: F401
