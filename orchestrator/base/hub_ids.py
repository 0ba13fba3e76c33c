"""How a repository on the Hugging Face Hub is named."""

import re

REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
"""An owner and a name, such as Qwen/Qwen2.5-3B."""
