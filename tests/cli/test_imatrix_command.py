from support import imatrices

import ggjit as gg


def test_imatrix_reads_stdin_and_writes_in_the_current_folder(ggjit, tmp_path, monkeypatch):
    model, _ = imatrices.build(tmp_path, "mixtral")
    monkeypatch.chdir(tmp_path)
    result = ggjit("imatrix", "-m", model, "-f", "-", "-c", 32, "--chunks", 3, "-t", 1, stdin=imatrices.TEXT.encode())
    assert (result.code, result.out) == (0, "")
    assert "Wrote 'imatrix.gguf'" in result.err
    assert gg.GGUF("imatrix.gguf").tensors["blk.1.attn_v.weight.counts"].numpy() == 96
