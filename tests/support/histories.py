"""Made-up job history, for tests and the benchmark of `advise`."""

import json

BEGAN = 1_798_000_000


class Expression(str):
    pass


def ad(number, peak=900, seconds=3600, **others):
    """A successful job. An attribute that is None is left out."""
    attributes = {
        "ClusterId": number,
        "ProcId": 0,
        "GlobalJobId": f"submit#{number}.0#{BEGAN}",
        "Owner": "ann",
        "JobStatus": 4,
        "ExitCode": 0,
        "ExitBySignal": False,
        "RequestCpus": 1,
        "RequestMemory": 4000,
        "MemoryUsage": Expression("((ResidentSetSize + 1023) / 1024)"),
        "ResidentSetSize": peak * 1024,
        "NumJobStarts": 1,
        "RemoteUserCpu": seconds * 0.75,
        "RemoteSysCpu": seconds * 0.05,
        "RemoteWallClockTime": float(seconds),
        **others,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def as_long(ads):
    def line(name, value):
        return (
            f"{name} = {value if isinstance(value, Expression) else json.dumps(value, ensure_ascii=False)}\n"
        )

    return "".join("".join(line(*item) for item in each.items()) + "\n" for each in ads)


def as_json(ads):
    def plain(each):
        return {
            name: f"/Expr({value})/" if isinstance(value, Expression) else value
            for name, value in each.items()
        }

    return "[\n" + "\n,\n".join(json.dumps(plain(each), indent=2) for each in ads) + "\n]\n"
