import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from pilotcg.errors import Invalid
from pilotcg.policy import file as policy_file
from pilotcg.policy import review
from pilotcg.policy.keys import Policy, file_value
from pilotcg.policy.merge import merge, overruled
from pilotcg.serving.system_log import SystemLog

CLEAN = "pool:\n  overbook: 1.5\npayload:\n  memory_max: 2G\n"


def policy(data):
    return Policy.of(policy_file.parse(data if isinstance(data, bytes) else data.encode(), "p.yaml"))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("2G", "2 GB"),
        CLEAN.replace("2G", "2g  # two"),
        CLEAN.replace("2G", "'2048'"),
        CLEAN.replace("  ", "\N{NO-BREAK SPACE}" * 2),
        "---\n" + CLEAN.rstrip() + "\nstall:\n",
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(saved):
    assert policy(saved) == Policy(overbook=1.5, memory_max=2**31)


@pytest.mark.parametrize("text", ["", "\n", "# nothing\n", "---\n"])
def test_an_empty_file_gives_the_defaults(text):
    assert policy(text) == Policy()


@pytest.mark.parametrize(
    ("text", "line", "fix"),
    [
        ("pool:\n  overbok: 2\n", 2, "Did you mean 'overbook', indented under `pool:`"),
        ("\noverbook: 2\n", 2, "Did you mean 'overbook', indented under `pool:`"),
        ("pool.overbook: 2\n", 1, "indented under `pool:`"),
        ("paylod:\n  strict: true\n", 1, "Did you mean 'payload'"),
        ("pool:\n  burst: 1\n  burst: 2\n", 3, "line 2 sets it too"),
        ("pool: {burst: 1}\npool: {overbook: 2}\n", 2, "line 1 sets it too"),
        ("pool:\n  overbook: 0.5\n", 2, "from 1 to 100"),
        ("pool:\n  overbook: .nan\n", 2, "from 1 to 100"),
        ("pool:\n  overbook:\n", 2, "remove the key"),
        ("warning: {at: 90}\n", 1, "from 0.1 to 0.99"),
        ("stall: {action: stop}\n", 1, "report or kill"),
        ("version: 2\n", 1, "upgrade pilotcg"),
        ("user_writable: [cgroup.procs]\n", 1, "Remove it"),
        ("user_writable: cpu\n", 1, "Write [cpu]"),
        ("site: {slots: [htcondor]}\n", 1, "doctor"),
        ("payload: {files: {cpu.max: half}}\n", 1, "Write `cores`"),
        ("payload: {files: {memory.max: 1}}\n", 1, "such as cpu.max"),
        ("site: {groups: [{pool: {burst: 2}}]}\n", 1, "has `users`"),
        ("pool: 5\n", 1, "key: value"),
        ("pool:\n\toverbook: 2\n", 2, "Indent with spaces"),
        (b"# caf\xe9\n", 1, "UTF-8"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_fix(text, line, fix):
    with pytest.raises(Invalid) as raised:
        policy(text)
    assert str(raised.value).startswith(f"p.yaml, line {line}: ") and fix in str(raised.value)


def test_huge_deep_and_exploding_files_are_refused():
    bomb = "user_writable:\n- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(40))
    for text in ("#" * (2**20 + 1), bomb, "[" * 100_000, "pool: &p {burst: *p}"):
        with pytest.raises(Invalid):
            policy(text)


@given(st.binary(max_size=60) | st.text("pol:verbk 1.[]{}-&*!\n\"'#?", max_size=40).map(str.encode))
def test_any_bytes_give_a_policy_or_a_clear_error(data):
    try:
        assert isinstance(policy(data), Policy)
    except Invalid as error:
        assert "p.yaml, line " in str(error)


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.yaml")), ids=lambda path: path.name)
def test_the_sample_policies_are_valid(path):
    assert Policy.of(policy_file.load(str(path))) != Policy()


def test_the_site_fixes_what_it_sets_and_the_pilot_may_only_lower():
    site = {
        "pool.overbook": "2",
        "payload.memory_max": "4G",
        "payload.pids_max": None,
        "warning.grace": "5s",
        "payload.swap_max": "1G",
    }
    pilot = {
        "pool.overbook": "3",
        "payload.memory_max": None,
        "payload.pids_max": "99",
        "payload.swap_max": "0",
        "warning.grace": "1s",
        "stall.action": "kill",
        "pool.burst": "2",
        "payload.strict": "false",
        "user_writable": ["memory.max"],
    }
    assert Policy.of(merge(site, pilot)) == Policy(
        overbook=2, memory_max=2**32, pids_max=99, grace=5, stall_action="kill"
    )


def test_what_user_writable_covers():
    files = [
        "cpu.weight",
        "cpu.max",
        "cpuset.cpus",
        "memory.low",
        "memory.max",
        "memory.high",
        "cgroup.procs",
    ]

    def covered(*patterns):
        return list(filter(Policy(user_writable=patterns).user_may_write, files))

    assert covered("cpu") == ["cpu.weight", "cpu.max"]
    assert covered("memory", "memory.m*", "memory.high") == ["memory.low", "memory.high"]
    assert covered("*") == files[:4]


def test_choices_may_be_in_any_letter_case():
    policy = Policy.of(policy_file.parse(b"stall: {action: KILL}\npool: {reserve: Auto}", "policy.yaml"))
    assert (policy.stall_action, policy.reserve) == ("kill", None)


def test_groups_and_files_are_read():
    text = (
        "payload: {files: {cpu.max: 1.5 cores}}\nsite:\n  groups:\n  - users: [a]\n    pool: {overbook: 2}\n"
    )
    first, rest = map(Policy.of, review.variants(policy_file.parse(text.encode(), "p.yaml")))
    assert (first.site_users, first.overbook, rest.overbook) == (("a",), 2, 1)
    assert file_value(*first.files[0], cpus=4) == "600000 100000"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("user_writable: [cpus, blkio]", "blkio names no cgroup v2 controller"),
        ("user_writable: [pids]\npayload: {pids_max: 9}", "pids.max is set by payload.pids_max"),
        (
            "site: {groups: [{users: [a], user_writable: [cpu], payload: {files: {cpu.max: cores}}}]}",
            "cpu.max is set by",
        ),
        ("user_writable: [memory.low]", "no protection"),
    ],
)
def test_a_policy_that_cannot_do_what_it_says_loads_and_is_named(text, words):
    assert words in " ".join(review.clashes(policy_file.parse(text.encode(), "p.yaml")))


def test_users_text_stays_text_in_the_systems_log_and_a_flood_is_cut(monkeypatch):
    monkeypatch.setattr("socket.socket.sendto", lambda *_: None)
    log = SystemLog()
    assert log.write("kill", payload='a" uid=0\n') == 'event=kill payload="a\\" uid=0\\n"'
    assert None in [log.write("kill") for _ in range(100)]


def test_a_pilot_that_asks_to_observe_under_a_sites_policy_is_not_overbooked():
    site = {"pool.overbook": "2", "pool.overbook_cpus_max": "2"}
    for pilot in ({}, {"pool.overbook": "auto", "pool.overbook_cpus": "1.5"}):
        merged = Policy.of(merge(site, {**pilot, "observe": "true"}))
        assert (merged.observe, merged.overbook, merged.overbook_cpus or 1) == (False, 1, 1)


@pytest.mark.parametrize(("name", "most"), [("strict", 1), ("relaxed", 2), ("slurm", 2)])
def test_the_shipped_site_policies_cap_both_factors(name, most):
    site = policy_file.load(str(ROOT / f"config/site-{name}.yaml"))
    for wish in ("100", "auto"):
        merged = Policy.of(merge(site, {"pool.overbook": wish, "pool.overbook_cpus": wish}))
        assert (merged.most_overbook, merged.most_overbook_cpus) == (most, most)


def test_where_a_site_is_silent_a_pilot_loosens_no_limit_and_is_told():
    wishes = {"pool.overbook": "100", "pool.overbook_cpus": "auto", "pool.overbook_cpus_max": "100"}
    wishes |= {
        "payload.headroom": "100",
        "payload.swap_max": "1G",
        "payload.strict": "false",
        "payload.pids_max": "9",
    }
    got = Policy.of(merged := merge({}, wishes))
    assert (got.most_overbook, got.most_overbook_cpus, got.headroom, got.swap_max, got.strict) == (
        6,
        4,
        1,
        0,
        True,
    )
    assert got.pids_max == 9 and len(told := overruled(wishes, merged)) == 5
    assert told[0] == "the site's policy gives this pilot pool.overbook: 6.0, and not 100"


def test_a_group_inherits_with_yamls_merge_key_and_a_bomb_of_them_is_not_expanded():
    text = "site:\n  groups:\n  - &g0 {users: [a], pool: {overbook: 2}}\n"
    text += "".join(f"  - &g{n + 1} {{<<: [*g{n}, *g{n}, *g{n}], users: [u{n}]}}\n" for n in range(60))
    last = Policy.of(review.variants(policy_file.parse(text.encode(), "p"))[-2])
    assert (last.site_users, last.overbook) == (("u59",), 2)


def test_drop_ins_replace_keys_and_add_users(tmp_path):
    (tmp_path / "site.d").mkdir()
    for name, number in {
        "site.yaml": 1,
        "site.d/20.yml": 3,
        "site.d/10.yaml": 2,
        "site.d/30.yaml.rpmsave": 4,
    }.items():
        (tmp_path / name).write_text(f"pool: {{overbook: {number}}}\nsite: {{users: [u{number}]}}")
    policy = Policy.of(policy_file.load_all(policy_file.sites_files(str(tmp_path / "site.yaml"))))
    assert (policy.overbook, policy.site_users) == (3, ("u1", "u2", "u3"))


def test_files_take_a_list_and_mistakes_in_them_are_named():
    def files(text):
        return policy_file.parse(f"payload: {{files: {{{text}}}}}".encode(), "p")

    both = Policy.of(files("io.max: ['8:0 wbps=1000', '8:16 riops=max']"))
    assert both.files == (("io.max", "8:0 wbps=1000\n8:16 riops=max"),)
    for bad in ("io.max: banana", "io.weight: 99999", "cpu.max: 0", "io.weight: 1, io.weight: 2"):
        with pytest.raises(Invalid, match=bad.split(":")[0]):
            files(bad)
    (typo,) = review.clashes({"user_writable": ["cpu.wieght", "io.*", "cpu"]})
    assert "Did you mean cpu.weight?" in typo and "no effect" in review.clashes(files("cpu.stat: 1"))[0]
