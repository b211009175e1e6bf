//! A node that comes and goes.

use super::{LAB, Result, kubectl, unique};

/// A fourth node, for one scenario.
pub struct Guest(pub String);

impl Guest {
    /// With `link_target`, its `/var/lib/kubelet` is a symlink to that.
    pub fn join(link_target: Option<&str>) -> Result<Self> {
        let guest = Self(unique("guest"));
        LAB.call(&["join", &guest.0, link_target.unwrap_or_default()])?;
        Ok(guest)
    }

    /// It has Debian's kernel, and is many times slower than the others.
    pub fn join_emulated() -> Result<Self> {
        let guest = Self(unique("emulated"));
        LAB.call(&["join-emulated", &guest.0])?;
        Ok(guest)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let node = &self.0;
        let steps = [
            LAB.call(&["destroy", node]),
            kubectl(&format!("delete node {node}")),
            kubectl(&format!("delete pods --all-namespaces --field-selector spec.nodeName={node} --force")),
        ];
        steps.into_iter().filter_map(Result::err).for_each(|error| println!("{error}"));
    }
}
