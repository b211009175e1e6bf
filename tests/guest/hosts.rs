//! Nodes that each have a network, a host name and a mount table of their own, on a bridge in the sandbox's network.

use std::process::Command;

use crate::harness::*;

const BRIDGE: &str = "bridge0";
/// The sandbox's own addresses.
pub const IPV4: &str = "192.0.2.1";
pub const IPV6: &str = "2001:db8::1";

pub fn make_bridge() -> Result<()> {
    cmd!("ip", "link", "add", BRIDGE, "up", "type", "bridge")?;
    cmd!("ip", "address", "add", format!("{IPV4}/24"), "dev", BRIDGE)?;
    cmd!("ip", "address", "add", format!("{IPV6}/64"), "dev", BRIDGE, "nodad").map(drop)
}

/// Gives the network of a process a cable of this name to the bridge, and addresses that end in `number`.
pub fn plug_in(pid: i32, cable: &str, number: usize) -> Result<()> {
    let pid = pid.to_string();
    cmd!("ip", "link", "add", cable, "up", "master", BRIDGE, "type", "veth", "peer", "name", "eth0", "netns", pid)?;
    let script = format!(
        "ip link set lo up; ip link set eth0 up
        ip address add 192.0.2.{number}/24 dev eth0; ip address add 2001:db8::{number}/64 dev eth0 nodad"
    );
    cmd!("nsenter", "--target", pid, "--net", "sh", "-ec", script).map(drop)
}

pub struct Host {
    pub name: &'static str,
    pub address: String,
    /// Keeps the namespaces.
    process: Process,
}

impl Host {
    pub fn boot_all(sandbox: &Sandbox, names: &[&'static str]) -> Result<Vec<Self>> {
        (0..names.len()).map(|index| Self::boot(sandbox, names[index], &names[..index])).collect()
    }

    /// The node's folder is a shared mount, so the test sees all of the node's mounts and the node sees no other's.
    fn boot(sandbox: &Sandbox, name: &'static str, earlier: &[&str]) -> Result<Self> {
        let home = sandbox.folder(name)?;
        cmd!("mount", "--bind", "--make-shared", home, home)?;
        let script = r#"hostname "$1"; home=$2; shift 2
            for other; do mount --make-rprivate "$other"; umount --lazy "$other"; done
            touch "$home/booted"; exec sleep 1000000"#;
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--uts", "--mount", "--propagation=unchanged", "sh", "-ec", script, "sh", name]);
        let process = Process::spawn(unshare.arg(&home).args(earlier.iter().map(|node| sandbox.path(node))))?;
        wait_until("the node has booted", || Ok(home.join("booted").exists()))?;
        let number = earlier.len() + 2;
        plug_in(process.pid().as_raw_pid(), name, number)?;
        Ok(Self { name, address: format!("192.0.2.{number}"), process })
    }

    /// Words to put before a command, so that it runs here.
    pub fn entry(&self) -> [String; 5] {
        let target = format!("--target={}", self.process.pid().as_raw_pid());
        ["nsenter", &target, "--net", "--uts", "--mount"].map(String::from)
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(&self.entry()[1..]);
        command
    }

    pub fn shell(&self, script: &str) -> Result<String> {
        run(self.command().args(["sh", "-ec", script]))
    }
}

/// Pulls a node's cable, or puts it back.
pub fn set_link(node: &str, is_up: bool) -> Result<()> {
    cmd!("ip", "link", "set", node, if is_up { "up" } else { "down" }).map(drop)
}
