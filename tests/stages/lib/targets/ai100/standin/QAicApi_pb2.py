"""The SDK's protobuf messages, carried here as JSON."""

import json
from types import SimpleNamespace

BUFFER_IO_TYPE_INPUT, BUFFER_IO_TYPE_OUTPUT = 0, 1
FLOAT_TYPE, FLOAT_16_TYPE, INT8_Q_TYPE, UINT8_Q_TYPE, INT16_Q_TYPE, INT32_Q_TYPE = range(6)
INT32_I_TYPE, INT64_I_TYPE, INT8_TYPE = range(6, 9)


class IoDesc:
    def ParseFromString(self, data):
        assert isinstance(data, bytes)
        vars(self).update(vars(json.loads(data, object_hook=lambda fields: SimpleNamespace(**fields))))
