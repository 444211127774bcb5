"""The layout on disk that `funcpar.save` writes. It extends that of `torch.distributed.checkpoint` (DCP).

- `.metadata` is DCP's table of contents: each entry's name, shape and dtype, and where its chunks lie. See
  `metadata.py` and `names.py`.
- `<save id>-<rank>.distcp` holds the chunks that one rank wrote, each as `torch.save` writes it.
- `<save id>.json` is the manifest: the format's version, the checksums, and the tree's containers and Python
  values. See `manifest.py` and `outline.py`.

DCP's tools ignore the manifest, and `reader.py` also opens their checkpoints, which have none.
"""
