"""The public headers. Their enumerations are written from the Python ones."""

from __future__ import annotations

from enum import IntEnum
from pathlib import Path

from ...compiler.frontends.nnrt import enums
from ...runtime.errors import ReturnCode

_TEMPLATES = Path(__file__).parent / "include"
_MARK = "/* `nnkiln ndk` puts the enumerations here. */"

# The name of each C type, the prefix of its members after OH_NN_, and the members.
_ENUMERATIONS: tuple[tuple[str, str, type[IntEnum]], ...] = (
    ("OH_NN_ReturnCode", "", ReturnCode),
    ("OH_NN_PerformanceMode", "PERFORMANCE_", enums.PerformanceMode),
    ("OH_NN_Priority", "PRIORITY_", enums.Priority),
    ("OH_NN_Format", "FORMAT_", enums.Format),
    ("OH_NN_DeviceType", "", enums.DeviceType),
    ("OH_NN_DataType", "", enums.DataType),
    ("OH_NN_OperationType", "OPS_", enums.Op),
    ("OH_NN_TensorType", "", enums.TensorType),
)

_FUSE_TYPE = """\
/* One byte, so that a variable of it can be an int8 parameter's data. */
#ifdef __cplusplus
typedef enum : int8_t {members} OH_NN_FuseType;
#else
typedef int8_t OH_NN_FuseType;
enum {members};
#endif"""


def headers() -> dict[str, str]:
    """Return each header's text by its file's name."""
    types = [
        f"typedef enum {_members(prefix, enum)} {name};" for name, prefix, enum in _ENUMERATIONS
    ]
    types.append(_FUSE_TYPE.format(members=_members("FUSED_", enums.FuseType)))
    return {
        path.name: path.read_text().replace(_MARK, "\n\n".join(types))
        for path in sorted(_TEMPLATES.glob("*.h"))
    }


def _members(prefix: str, enum: type[IntEnum]) -> str:
    lines = ",\n".join(f"  OH_NN_{prefix}{member.name} = {member.value}" for member in enum)
    return f"{{\n{lines}\n}}"
