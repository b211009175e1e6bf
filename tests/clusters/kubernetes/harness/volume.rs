//! A PersistentVolume, and the traces that it has on the nodes.

use super::release::{LOCAL_POOL, SHARED_POOL};
use super::{LAB, Result, Value, ensure, eventually, kubectl, text};

pub struct Volume {
    pub name: String,
    pub claim: String,
    /// The name of its folder in the pool.
    key: String,
    pool: &'static str,
}

impl From<&Value> for Volume {
    fn from(object: &Value) -> Self {
        let id = text(object, "/spec/csi/volumeHandle");
        let (key, pool) = id.split_once('@').map_or((id, SHARED_POOL), |(key, _node)| (key, LOCAL_POOL));
        let (name, claim) = (text(object, "/metadata/name").into(), text(object, "/spec/claimRef/name").into());
        Self { name, claim, key: key.into(), pool }
    }
}

impl Volume {
    /// Whether the pool, as the node itself sees it, has these bytes in this volume.
    pub fn holds(&self, node: &str, bytes: &str) -> Result<bool> {
        let folder = format!("{}/volumes/{}", self.pool, self.key);
        Ok(!LAB.shell(node, &format!("grep -rls {bytes} {folder} || true"))?.is_empty())
    }

    /// A directory's mounts show its key, and the paths that pods get show its name.
    pub fn mounts_on(&self, node: &str) -> Result<Vec<String>> {
        let mut mounts = LAB.mounts(node)?;
        mounts.retain(|mount| mount.contains(&self.key) || mount.contains(&self.name));
        Ok(mounts)
    }

    pub fn loop_devices(&self) -> Result<usize> {
        Ok(LAB.call(&["loops"])?.lines().filter(|device| device.contains(&self.key)).count())
    }

    pub fn await_object_gone(&self) -> Result<()> {
        kubectl(&format!("wait --for delete persistentvolume/{} --timeout 3m", self.name)).map(drop)
    }

    pub fn await_gone(&self) -> Result<()> {
        self.await_object_gone()?;
        let nodes = kubectl("get nodes --output jsonpath={.items[*].metadata.name}")?;
        eventually(|| {
            for node in nodes.split_whitespace() {
                let mounts = self.mounts_on(node)?;
                ensure!(mounts.is_empty(), "{node} still has {mounts:#?}");
                let files = LAB.shell(node, &format!("[ ! -e {0} ] || find {0} -name '*{1}*'", self.pool, self.key))?;
                ensure!(files.is_empty(), "{node} still has {files}");
            }
            ensure!(self.loop_devices()? == 0, "{} still has a loop device", self.key);
            Ok(())
        })
    }
}
