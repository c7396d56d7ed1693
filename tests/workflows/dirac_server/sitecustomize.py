"""Takes the place of DIRAC's servers, in the agent and in each job wrapper. Every call is noted in `calls`.

The matcher hands out the files in `queue/`. A rescheduled job goes to another pilot.
"""

import json
import os
from pathlib import Path

from DIRAC import S_ERROR, S_OK
from DIRAC.Core.Base.Client import Client
from DIRAC.Core.Security.X509Chain import X509Chain
from DIRAC.Core.Utilities import DErrno
from DIRAC.FrameworkSystem.Client.ProxyManagerClient import ProxyManagerClient

HOME = Path(os.environ["DIRAC_SERVER_HOME"])


def request_job(element):
    for path in sorted(HOME.glob("queue/*")):
        jdl = path.read_text()
        path.unlink()
        return S_OK({"JobID": int(path.name), "JDL": jdl, "Owner": "ada", "Group": "users"})
    return S_ERROR(DErrno.EWMSNOMATCH)


class Server:
    def __getattr__(self, name):
        def call(*arguments):
            with open(HOME / "calls", "a") as calls:
                calls.write(json.dumps([name, *arguments], default=str) + "\n")
            result = request_job(*arguments) if name == "requestJob" else S_OK({})
            return {**result, "rpcStub": (("url", {}), name, arguments)}

        return call


Client._getRPC = lambda *_, **__: Server()


def issue_proxy(*_):
    owner, proxy = X509Chain(), X509Chain()
    owner.loadChainFromFile(str(HOME / "cert.pem"))
    owner.loadKeyFromFile(str(HOME / "key.pem"))
    proxy.loadProxyFromString(owner.generateProxyToString(86400, diracGroup="users")["Value"])
    return S_OK(proxy)


ProxyManagerClient.getPayloadProxyFromDIRACGroup = issue_proxy
