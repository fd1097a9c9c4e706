"""The other end of `measuring.fresh`."""

import importlib
import json
import os
import sys

if __name__ == "__main__":
    module, name, arguments = sys.argv[1:]
    result = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(result))
