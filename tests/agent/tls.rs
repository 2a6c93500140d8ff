//! TLS and client certificates.

use nix::sys::signal::Signal;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, SanType};

use crate::support::*;

fn authority(host: &Host, name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    write(host.dir.join(format!("{name}.crt")), issuer.pem().replace('\n', "\r\n"));
    issuer
}

fn issue(host: &Host, issuer: &CertifiedIssuer<'static, KeyPair>, name: &str, subject: SanType) {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.subject_alt_names.push(subject);
    write(host.dir.join(format!("{name}.crt")), params.signed_by(&key, issuer).unwrap().pem());
    write(host.dir.join(format!("{name}.key")), key.serialize_pem());
}

#[test]
fn certificates_and_tokens_admit_callers_and_sighup_rotates_them() {
    let (mut host, port) = (Host::mock(), free_port());
    let (ours, foreign) = (authority(&host, "ca"), authority(&host, "foreign"));
    let loopback = || SanType::IpAddress([127, 0, 0, 1].into());
    issue(&host, &ours, "server", loopback());
    issue(&host, &ours, "by-dns", SanType::DnsName("Scheduler.test".try_into().unwrap()));
    issue(&host, &ours, "by-uri", SanType::URI("spiffe://lab/reader".try_into().unwrap()));
    issue(&host, &ours, "unlisted", SanType::DnsName("other.test".try_into().unwrap()));
    issue(&host, &foreign, "forged", SanType::DnsName("scheduler.test".try_into().unwrap()));
    let dir = host.dir.clone();
    host.set(json!({"api": {
        "listen": format!("127.0.0.1:{port}"),
        "tls": {"cert": dir.join("server.crt"), "key": dir.join("server.key"), "client_ca": dir.join("ca.crt")},
        "clients": [
            {"name": "s", "role": "schedule", "cert_name": "scheduler.test"},
            {"name": "r", "role": "read", "cert_name": "spiffe://lab/reader"},
            client("t", "schedule"),
        ],
    }}))
    .start();
    write(dir.join("token"), "token-t\r\n");
    let call = |line: &str| {
        let url = format!("https://127.0.0.1:{port}");
        let output = host.command(&["--agent", &url]).args(line.split(' ')).current_dir(&dir).output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    for (line, succeeds, says) in [
        ("allocate --json --ca ca.crt --cert by-dns.crt --key by-dns.key", true, "client:s"),
        ("allocate --json --ca ca.crt --token-file token", true, "client:t"),
        ("status --ca ca.crt --cert by-uri.crt --key by-uri.key", true, "free"),
        ("allocate --ca ca.crt --cert by-uri.crt --key by-uri.key", false, "has the role read"),
        ("status --ca ca.crt --cert unlisted.crt --key unlisted.key", false, "api.clients"),
        ("status --ca ca.crt --cert forged.crt --key forged.key", false, "error"),
        ("status --ca ca.crt", false, "bearer token"),
        ("status --ca foreign.crt --token-file token", false, "certificate"),
    ] {
        let (succeeded, said) = call(line);
        assert!(succeeded == succeeds && said.contains(says), "{line}: {said}");
    }
    issue(&host, &foreign, "server", loopback());
    host.signal(host.agent_pid(), Signal::SIGHUP);
    eventually("the new certificate", || call("status --ca foreign.crt --token-file token").0);
}
