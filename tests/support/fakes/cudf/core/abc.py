class Serializable:
    def __init__(self, content):
        self.content = content

    def __sizeof__(self):
        return len(self.content)

    def host_serialize(self):
        return {}, [self.content]

    @classmethod
    def host_deserialize(cls, header, frames):
        import cudf

        return cudf.DataFrame(bytes(frames[0]))

    device_deserialize = host_deserialize
