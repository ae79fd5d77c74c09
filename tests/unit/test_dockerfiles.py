"""How the engine reads a task's Dockerfile and adds build arguments to it."""

from llenvs_ray.tasks.dockerfile import base_images, with_arguments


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
