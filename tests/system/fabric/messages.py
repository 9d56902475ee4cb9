"""P4Runtime's messages, compiled from the product's .proto file at import."""

import importlib.util
import subprocess
import tempfile
from pathlib import Path

from google.protobuf import text_format

SWITCH_CTL = Path(__file__).resolve().parents[3] / "switch-ctl"
P4INFO = SWITCH_CTL / "p4" / "ark.p4info.txt"
SERVICE = "p4.v1.P4Runtime"
DEVICE_ID = 1
CPU_PORT = 64


def _compile():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["protoc", f"--proto_path={SWITCH_CTL}/runtime", f"--python_out={folder}",
                        "p4runtime.proto"], check=True)
        spec = importlib.util.spec_from_file_location("p4runtime_pb2", f"{folder}/p4runtime_pb2.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


p4 = _compile()


def read_p4info(path=P4INFO):
    if path.suffix == ".bin":
        return p4.P4Info.FromString(path.read_bytes())
    return text_format.Parse(path.read_text(), p4.P4Info())


def shortest(number):
    return number.to_bytes(max(1, (number.bit_length() + 7) // 8), "big")
