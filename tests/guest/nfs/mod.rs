//! Filesystems for many nodes, with NFS-Ganesha and the kernel's own client. LINSTOR and Hetzner are stand-ins.

mod disks;
mod kubelet;
mod local;
mod site;
mod writers;
