//! Node loss, with Kubernetes' own scheduler and controllers. The test plays the kubelets.

mod hcloud;
mod linstor;
pub mod stage;
mod suspension;
