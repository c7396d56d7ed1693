# scripts/build-packages defines tree, sources, own_version and own_release.
%define _binaries_in_noarch_packages_terminate_build 0
%define __os_install_post %{nil}
%define _build_id_links none

Name: pilotcg
Version: %{own_version}
Release: %{own_release}
Summary: Payload manager for grid pilots
License: Unspecified
BuildArch: noarch
AutoReqProv: no
Requires: (python3 >= 3.9 or python39 or python3.11 or python3.12)

%description
Gives each payload of a pilot job its own cgroup, with limits that the site owns.

%install
cp -a %{tree}/. %{buildroot}/

%post -f %{sources}/after-install

%preun -f %{sources}/before-removal

%files
/opt/pilotcg
/usr/bin/pilotcg
/usr/lib/systemd/system/pilotcg-site.*
/usr/share/man/man1/pilotcg*
%dir /etc/pilotcg
%config(noreplace) /etc/pilotcg/site.yaml
