"""How the engine reads a task's Dockerfile and adds build arguments to it."""

from llenvs_ray.tasks.dockerfile import base_images, newer_syntax, with_arguments


def test_the_bases_of_a_dockerfile_are_no_stages_variables_or_scripts():
    text = b"FROM --platform=x a:1 AS One\nRUN python <<E\nfrom b import c\nE\nFROM one\nFROM $D\nfrom \\\n e/f\n"
    assert base_images(text + b"FROM scratch\n") == ["a:1", "e/f"]


def test_a_sites_variables_are_declared_for_each_stage_and_nowhere_else():
    stages = [
        "from a AS b\nARG X\nRUN cat <<-'SQL'\nFROM orders\n\tSQL\n",
        "FROM \\\n# c\n d\nARG X\nRUN x \\\n from y\n",
    ]
    plain = "".join(stages).replace("ARG X\n", "").encode()
    assert with_arguments(b"\xef\xbb\xbf" + plain.replace(b"\n", b"\r\n"), ["X"]).decode() == "".join(stages)


def test_newer_syntax_is_found_only_in_instructions():
    plain = b"FROM a\n# COPY --link a b\nRUN ln --link a; cat <<<word; echo '1<<x'\n"
    assert newer_syntax(plain) == {}
    assert newer_syntax(b"FROM a\nrun cat <<-'END' >f\nCOPY --link a b\nEND\n") == {"a heredoc": (4, 8)}
    assert newer_syntax(b"FROM a\nCOPY \\\n --link=true a b\n") == {"`COPY --link`": (5, 6)}
