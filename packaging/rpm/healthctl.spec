# The files are staged already, perhaps for another architecture: rpmbuild must not strip or compile them.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global source_date_epoch_from_changelog 0
# What RHEL 9's rpm reads, also in FIPS mode, whichever rpm builds it.
%global _rpmformat 4
%global _binary_filedigest_algorithm 8
%global _binary_payload w4.gzdio

Name: healthctl
Version: @VERSION@
Release: @RELEASE@
Summary: Health agent for GPU cluster nodes
# rpmbuild requires this field.
License: Unspecified
# The libraries inside are private, and provide nothing to other packages.
AutoReqProv: no
Requires: python@PYTHON@, glibc >= @GLIBC@, libstdc++, coreutils, curl, findutils, gawk, grep, sed, systemd, util-linux

%description
Checks a node's GPUs, drives, fabric and shares, and tells Slurm whether a job
may start there. It starts in observe-only mode, in which it drains nothing.

%install
mkdir -p %{buildroot}
cp -a '@ROOT@/.' %{buildroot}

%files
/usr/bin/healthctl
/usr/lib/healthctl
/usr/lib/systemd/system/healthctl.*
/usr/share/healthctl
/usr/share/bash-completion/completions/healthctl
/usr/share/zsh/site-functions/_healthctl
%doc /usr/share/doc/healthctl
%doc /usr/share/man/man1/*

# A script's first argument counts the versions that will be installed afterwards.
%post
# Only once, so an administrator's `systemctl disable` holds.
[ "$1" != 1 ] || systemctl --quiet enable healthctl.socket healthctl.service || true

%posttrans
# Not sooner: the older version's modules are removed only just before this.
set -e
@FUNCTIONS@
configure
restart_agent systemctl

%preun
[ "$1" = 0 ] || exit 0
@FUNCTIONS@
stop_units
systemctl --quiet disable healthctl.socket healthctl.service || true

%postun
[ "$1" = 0 ] || exit 0
@FUNCTIONS@
remove_bytecode
rm -rf --one-file-system /run/healthctl
reload_units
