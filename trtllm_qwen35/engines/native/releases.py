"""The first release whose own Qwen3.5 loads each kind of checkpoint. Read from its source, never run.

No copy of that source carries a release tag, so each follows from the date of a merge.
"""

from ...hosts.capabilities import SINCE
from ...hosts.releases import Since

FIRST = SINCE["native"]
NVFP4 = Since.of("1.3.0rc10", "PR 12302")
DENSE = Since.of("1.3.0rc14", "PR 13090")
FP8_DIALECTS = Since.of("1.3.0rc19", "PR 15067")
"""ModelOpt's block scales and compressed-tensors' FP8; also when it began to exclude conv1d itself."""
MIXED = Since.of("1.3.0rc21", "PR 15703")
"""Mixed precision, and the label of weight-only NVFP4."""
CHANNEL_IN_PROJ = Since.of("1.3.0rc25", "PR 17433")
MIXED_DENSE_MLP = Since.of("1.3.0rc26", "PR 18387")
MIXED_CHANNEL = Since.of("1.3.0rc26", "PR 17433, PR 18387")
FP8_IN_PROJ = Since.of("1.3.0rc29", "PR 19519")
FLAT_BLOCK_FP8 = Since.of(None, "_torch/models/modeling_qwen3_5.py after PR 16598", earliest="1.3.0rc24")
"""That source file has the fault, and no change that mends it was found."""
MIXED_COMPRESSED = Since.of(None, "issue 17723, PR 17725", earliest="1.3.0rc25")
"""compressed-tensors' NVFP4 and several groups. The pull request was last seen open."""
