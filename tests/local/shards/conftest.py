from support.sharding import client, here, nannies_stay, shared  # noqa: F401
from support.stores import bucket, servers  # noqa: F401
