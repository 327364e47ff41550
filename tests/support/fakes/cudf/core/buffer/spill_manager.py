import cudf


def get_global_manager():
    return object() if cudf.get_option("spill") else None
