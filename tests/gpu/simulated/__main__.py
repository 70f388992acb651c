"""Run a script or a module on the simulated device.

python -m tests.gpu.simulated recipes/pretrain_rwkv.py --max_steps 2
python -m tests.gpu.simulated -m hf_pretrain.cli --help
"""

import runpy
import sys
from pathlib import Path

from tests.checkout.sitecustomize import use_checkout_in_children
from tests.gpu.simulated import activate

if __name__ == "__main__":
    use_checkout_in_children()
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            activate()
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *arguments] if not script.startswith("-"):
            activate()
            sys.argv = [script, *arguments]
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")
        case _:
            sys.exit(__doc__)
