"""What changed in an overlay between two moments. Plain folders stand in for its upper directory and its mount."""

import os
import shutil
import stat

import pytest
from support.files import write_files

from llenvs_ray.runtimes.rootfs.changes import WHITEOUT, FileChanges, compare, index, merged

PREFIX = "user.overlay."


@pytest.fixture
def upper(tmp_path):
    (tmp_path / "upper").mkdir()
    return tmp_path / "upper"


@pytest.fixture
def mount(tmp_path):
    return tmp_path / "mount"


def white_out(path):
    """The kernel hides a lower file behind a character device 0:0, which any user may create."""
    os.mknod(path, stat.S_IFCHR, 0)


def rewrite(path, text):
    """Writes until the change time moves, because the kernel's clock for file times advances in ticks."""
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:
        path.write_text(text)


def changes_since(before, upper, mount):
    return compare(before, index(upper, PREFIX), mount)


def test_an_index_lists_parents_first_and_follows_no_link(upper):
    write_files(upper, {"a/b/file": "", "odd \udcff\n": ""})
    (upper / "link").symlink_to("a")
    os.mkfifo(upper / "a/fifo")
    found = index(upper, PREFIX)
    assert {path: entry.kind for path, entry in found.items()} == {
        **dict.fromkeys([".", "./a", "./a/b"], stat.S_IFDIR),
        **dict.fromkeys(["./a/b/file", "./odd \udcff\n"], stat.S_IFREG),
        "./link": stat.S_IFLNK,
        "./a/fifo": stat.S_IFIFO,
    }
    order = list(found)
    assert all(order.index(os.path.dirname(path)) < order.index(path) for path in order[1:])


def test_an_index_has_whiteouts_and_only_the_overlays_own_attributes(upper):
    white_out(upper / "gone")
    for name, attribute in {"opaque": f"{PREFIX}opaque", "moved": f"{PREFIX}redirect", "other": "user.opaque"}.items():
        (upper / name).mkdir()
        os.setxattr(upper / name, attribute, b"y")
    found = index(upper, PREFIX)
    assert found["./gone"] == WHITEOUT
    assert [found[f"./{name}"].overlay_marks for name in ("opaque", "moved", "other")] == [(b"y",), (b"y",), ()]


def test_reading_changes_nothing(upper, mount):
    before = index(write_files(upper, {"a/file": "text"}), PREFIX)
    (upper / "a/file").read_text()
    assert changes_since(before, upper, mount) == FileChanges()


def test_new_and_edited_files_are_written_with_their_parents_and_without_their_neighbours(upper, mount):
    before = index(write_files(upper, {"a/b/edited": "1", "a/b/same": "", "c/same": ""}), PREFIX)
    rewrite(upper / "a/b/edited", "2")
    write_files(upper, {"d/new": ""})
    changes = changes_since(before, upper, mount)
    assert changes.written == {".", "./a", "./a/b", "./a/b/edited", "./d", "./d/new"}
    assert changes.removed == changes.replaced == []


def test_a_whiteout_is_a_removal_once(upper, mount):
    before = index(write_files(upper, {"etc/kept": ""}), PREFIX)
    white_out(upper / "etc/issue")
    changes = changes_since(before, upper, mount)
    assert (changes.removed, changes.written) == (["./etc/issue"], {".", "./etc"})
    assert changes_since(index(upper, PREFIX), upper, mount) == FileChanges()


def test_what_leaves_the_upper_directory_is_removed_by_its_topmost_path(upper, mount):
    before = index(write_files(upper, {"file": "", "tree/deep/leaf": ""}), PREFIX)
    (upper / "file").unlink()
    shutil.rmtree(upper / "tree")
    assert sorted(changes_since(before, upper, mount).removed) == ["./file", "./tree"]


def test_a_file_that_takes_a_directorys_place_needs_no_removals(upper, mount):
    before = index(write_files(upper, {"name/inner": ""}), PREFIX)
    shutil.rmtree(upper / "name")
    (upper / "name").touch()
    changes = changes_since(before, upper, mount)
    assert (changes.written, changes.removed, changes.replaced) == ({".", "./name"}, [], [])


@pytest.mark.parametrize("attribute", ["opaque", "redirect"])
def test_a_directory_that_is_cut_off_from_the_lower_one_is_stored_whole_from_the_mount(upper, mount, attribute):
    before = index(upper, PREFIX)
    write_files(upper, {"app/new": ""})
    white_out(upper / "app/hidden")
    os.setxattr(upper / "app", PREFIX + attribute, b"y")
    write_files(mount, {"app/new": "", "app/lower/file": "", "outside": ""})
    changes = changes_since(before, upper, mount)
    assert (changes.replaced, changes.removed) == (["./app"], [])
    assert changes.written == {".", "./app", "./app/new", "./app/lower", "./app/lower/file"}


def test_an_opaque_directory_that_was_stored_before_gives_only_its_changes(upper, mount):
    write_files(upper, {"app/old": ""})
    os.setxattr(upper / "app", f"{PREFIX}opaque", b"y")
    before = index(upper, PREFIX)
    write_files(upper, {"app/new": ""})
    changes = changes_since(before, upper, mount)
    assert (changes.written, changes.replaced) == ({".", "./app", "./app/new"}, [])


def test_a_directory_that_is_renamed_over_another_replaces_it(upper):
    before = index(write_files(upper, {"app/old": "", "next/sub/new": ""}), PREFIX)
    shutil.rmtree(upper / "app")
    (upper / "next").rename(upper / "app")
    changes = changes_since(before, upper, mount=upper)
    assert (changes.replaced, changes.removed) == (["./app"], ["./next"])
    assert changes.written == {".", "./app", "./app/sub", "./app/sub/new"}


def test_every_name_of_a_changed_file_is_written_so_that_its_hard_links_last(upper):
    write_files(upper, {"far/one": "", "next/other": ""})
    os.link(upper / "far/one", upper / "next/two")
    before = index(upper, PREFIX)
    (upper / "next").rename(upper / "app")
    os.setxattr(upper / "app", f"{PREFIX}opaque", b"y")
    changes = changes_since(before, upper, mount=upper)
    assert {"./far", "./far/one", "./app/two"} <= changes.written
    assert changes.inodes["./far/one"] == changes.inodes["./app/two"] != changes.inodes["./app/other"]


def test_a_merged_layer_removes_what_any_base_has_and_the_mount_lacks(upper, mount, tmp_path):
    bases = [
        write_files(tmp_path / "image", {"etc/issue": "", "etc/kept": "", "tree/leaf": "", "usr/untouched": ""}),
        write_files(tmp_path / "added", {"etc/motd": "", "was-file": ""}),
    ]
    write_files(mount, {"etc/kept": "", "etc/new": "", "usr/untouched": "", "was-file/inner": ""})
    write_files(upper, {"etc/new": ""})
    present = {".", "./etc", "./etc/new", "./was-file", "./was-file/inner"}
    changes = merged(present, index(upper, PREFIX), mount, bases)
    assert (changes.written, sorted(changes.removed)) == (present, ["./etc/issue", "./etc/motd", "./tree"])
    assert changes.inodes["./etc/new"] == (upper / "etc/new").stat().st_ino and "./was-file" not in changes.inodes


def test_a_merged_layer_does_not_look_through_a_link_that_replaced_a_directory(upper, mount, tmp_path):
    image = write_files(tmp_path / "image", {"link/inner": "", "target/other": ""})
    write_files(mount, {"target/other": ""})
    (mount / "link").symlink_to("target")
    assert merged({".", "./link"}, index(upper, PREFIX), mount, [image]).removed == []
