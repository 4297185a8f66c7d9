"""%flight push and pull."""


def test_values_go_to_every_rank_and_come_back_by_rank(ranks):
    ranks.run("rate, shape = 0.1, [2, 3]\nalias = shape\n%flight push rate, shape alias")
    ranks.run("%%ranks\nassert alias is shape\nscaled = rate * rank")
    ranks.run("%flight pull scaled")
    assert ranks.value("scaled") == [0, 0.1, 0.2]
    ranks.run("%flight pull scaled --from 2")
    assert ranks.value("scaled") == 0.2


def test_a_name_that_only_the_notebook_has_comes_with_the_command_to_push_it(ranks):
    ranks.run("only_here = 1")
    assert "`%flight push only_here`" in ranks.fail("%%ranks\nonly_here").error
    assert "%flight push" not in ranks.fail("%%ranks\nnowhere").error


def test_a_big_value_arrives_whole(ranks):
    ranks.run("import os, zlib\nbig = os.urandom(40_000_000)\n%flight push big")
    assert ranks.rank_values("__import__('zlib').crc32(big)") == [ranks.value("zlib.crc32(big)")] * 3
    ranks.run("%%ranks\ndel big")


def test_tensors_come_back_on_the_cpu(ranks):
    ranks.run(
        "%%ranks\nlayer = torch.nn.Linear(2, 1, device=device)\nout = torch.ones(2, device=device) * rank"
    )
    ranks.run("%flight pull layer out")
    assert ranks.value("[each.tolist() for each in out]") == [[0, 0], [1, 1], [2, 2]]
    described = "out[1].device.type, layer[1].weight.device.type, type(layer[1].weight).__name__"
    assert ranks.value(f"({described})") == ("cpu", "cpu", "Parameter")


def test_functions_and_classes_use_the_ranks_globals_and_bring_the_rest(ranks):
    ranks.run("""
        rank, offset = "the notebook's", 100
        class Shifter:
            def shift(self):
                return rank + offset
    """)
    ranks.run("%flight push Shifter")
    assert ranks.rank_values("Shifter().shift()") == [100, 101, 102]
    ranks.run("offset = 200\n%flight push Shifter")
    assert ranks.rank_values("Shifter().shift()") == [200, 201, 202]


def test_a_pushed_function_is_quoted_from_its_cell(ranks):
    defining = ranks.run("def broken():\n    return {}['missing key']")
    ranks.run("%flight push broken")
    error = ranks.fail("%%ranks 0\nbroken()").error
    assert f"<cell {defining.number}>" in error
    assert "-> 2     return {}['missing key']" in error


def test_what_cannot_be_moved_is_named_and_nothing_changes(ranks):
    ranks.run("%%ranks\nimport threading\nlock = threading.Lock()\nif rank != 1: partial = 1")
    ranks.run("import threading\npartial, held = 'as it was', threading.Lock()")
    assert (
        ranks.fail("%flight pull partial").error == "FlightError: Rank 1: there is no variable named partial."
    )
    assert ranks.value("partial") == "as it was"
    assert "Ranks 0-2: lock cannot be pickled" in ranks.fail("%flight pull lock").error
    assert "held cannot be pickled" in ranks.fail("%flight push held").error
    assert "no variable named absent" in ranks.fail("%flight push absent").error
    assert "not the name of a variable" in ranks.fail("%flight push model.weight").error
