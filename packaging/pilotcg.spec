# scripts/build-packages fills in the words between @ signs, and makes the source archive.
%global __os_install_post %{nil}

Name: pilotcg
Version: @VERSION@
Release: @RELEASE@
Summary: Payload manager for grid pilots
License: Unspecified
Group: System Environment/Daemons
Packager: The pilotcg project
Source0: %{name}-%{version}.tar.gz
Source1: after-install
Source2: before-removal
BuildArch: noarch
AutoReqProv: no
Requires: (python3 >= 3.9 or python39 or python3.11 or python3.12)
Requires(preun): findutils
@BUNDLED@

%description
A pilot is a batch job that runs other people's jobs. This service gives each
of those jobs its own cgroup, with limits that the site owns.

%prep
%setup -q

%build

%check
opt/pilotcg/bin/pilotcg config check etc/pilotcg/site.yaml
find . -name __pycache__ -prune -exec rm -rf {} +

%install
cp -a etc opt usr %{buildroot}/

%post -f %{SOURCE1}

%preun -f %{SOURCE2}

%files
/opt/pilotcg
/usr/bin/pilotcg
/usr/lib/systemd/system/pilotcg-site.*
%doc /usr/share/doc/pilotcg
%doc /usr/share/man/man[15]/pilotcg*
%dir /etc/pilotcg
%config(noreplace) /etc/pilotcg/site.yaml

%changelog
* @DAY@ The pilotcg project - @VERSION@-@RELEASE@
- Release @VERSION@. The steps to upgrade are in the manual.
