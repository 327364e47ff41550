from cudf.core.abc import Serializable


class Frame(Serializable):
    pass
