//! `--extra-pool`: a further pool of a node, which is made only where its disk is.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::store::{Stores, ThinPool};
use super::{OpenPool, Pool};
use crate::host::mount::{Location, Mount};
use crate::host::{Context, files, space};
use crate::settings;
use crate::volume::{Error, PoolName, Result};

/// In the default pool: `<name>.id` for each extra pool that has had a volume, and the records of each LVM pool.
const POOLS: &str = "pools";

#[derive(Clone)]
pub struct ExtraPool {
    pub name: PoolName,
    place: Place,
}

#[derive(Clone)]
enum Place {
    Folder(PathBuf),
    Lvm(ThinPool),
}

impl FromStr for ExtraPool {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (name, place) = text.split_once('=').ok_or("write NAME=DIR, or NAME=lvm:VG/THINPOOL")?;
        let (name, place) = (name.parse::<PoolName>()?, place.trim());
        if name.is_default() {
            return Err("that is the name of --pool; choose another".into());
        }
        let place = match place.split_once(':') {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("lvm") => Place::Lvm(rest.parse()?),
            _ if place.starts_with("/dev/") => {
                return Err("mount the disk and give a folder, or write lvm:VG/THINPOOL".into());
            }
            _ if place.starts_with('/') => Place::Folder(settings::path(place).map_err(|error| error.to_string())?),
            _ => return Err("give a folder by its whole path, or write lvm:VG/THINPOOL".into()),
        };
        Ok(Self { name, place })
    }
}

impl ExtraPool {
    /// Commas or lines come between them.
    pub fn parse_list(text: &str) -> std::result::Result<Vec<Self>, String> {
        text.split([',', '\n']).filter(|one| !one.trim().is_empty()).map(str::parse).collect()
    }

    /// Fails if two share a name or a place.
    pub fn check_apart(all: &[Self], default: &Path) -> std::result::Result<(), String> {
        let default = Self { name: PoolName::default(), place: Place::Folder(default.into()) };
        for (index, one) in all.iter().enumerate() {
            if let Some(other) = all[..index].iter().chain([&default]).find(|other| one.clashes_with(other)) {
                let problem = format!("the pools {} and {} have one name or place", other.name, one.name);
                return Err(format!("{problem}; give each --extra-pool its own, and put none inside another"));
            }
        }
        Ok(())
    }

    fn clashes_with(&self, other: &Self) -> bool {
        self.name == other.name
            || match (&self.place, &other.place) {
                (Place::Folder(one), Place::Folder(other)) => one.starts_with(other) || other.starts_with(one),
                (Place::Lvm(one), Place::Lvm(other)) => one.volume == other.volume,
                _ => false,
            }
    }

    /// The folder that has its records.
    pub fn path(&self, default: &Path) -> PathBuf {
        match &self.place {
            Place::Folder(path) => path.clone(),
            Place::Lvm(_) => default.join(POOLS).join(self.name.as_str()),
        }
    }

    pub(super) fn stores(&self) -> Stores {
        match &self.place {
            Place::Folder(_) => Stores::OF_FOLDER,
            Place::Lvm(thin_pool) => Stores::of_lvm(thin_pool.clone()),
        }
    }
}

/// What ties an extra pool to its node's default pool.
pub struct Membership {
    pub name: PoolName,
    pub home: Pool,
    pub stores: Stores,
    /// A folder of the orchestrator's on the node.
    pub lasting_folder: PathBuf,
}

impl Membership {
    /// The id that the pool had when it last got a volume. `None` also while the default pool cannot say.
    pub fn noted_id(&self) -> Option<String> {
        let note = self.home.root().and_then(|home| Ok(files::read(&home.id_note(&self.name))?));
        String::from_utf8(note.ok()??).ok()
    }

    /// The operator has started afresh, if the pool has another id now.
    pub fn forget_unless(&self, id: &str) -> Result<()> {
        if self.noted_id().is_some_and(|noted| noted != id) {
            let note = self.home.root()?.id_note(&self.name);
            files::remove(&note).and_then(|()| files::sync_parent(&note))?;
        }
        Ok(())
    }

    /// Fails unless a new pool belongs in the folder.
    pub fn check_has_disk(&self, path: &Path) -> Result<()> {
        self.home.open_folder()?;
        let why = match self.stores.supply() {
            Err(Error::PoolUnusable { problem, .. }) => problem,
            Err(other) => return Err(other),
            Ok(None) if self.lacks_own_disk(path)? && !path.exists() => {
                format!("there is no folder {path:?}; check the path, or mount a disk there")
            }
            Ok(None) if self.lacks_own_disk(path)? => format!(
                "{path:?} is not on a disk of its own; mount one there, or, to use the folder as it is, create an empty \
                 file named start-afresh in it"
            ),
            Ok(_) => return Ok(()),
        };
        Err(Error::NoPool { node: self.home.node().clone(), pool: self.name.clone(), why })
    }

    /// A container cannot see the host's root. But a folder that lies on it has its whole path within that filesystem.
    fn lacks_own_disk(&self, path: &Path) -> Result<bool> {
        let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
        let folder = File::open(existing).doing(|| format!("open {existing:?}"))?;
        let system = [Path::new("/"), Path::new("/proc/1/root"), &self.lasting_folder, self.home.path()];
        Ok(system.into_iter().any(|other| space::are_on_one_filesystem(other, existing))
            || Location::of(folder.as_fd())?.path().ends_with(existing.strip_prefix("/").unwrap_or(existing))
            || Mount::holding(folder.as_fd())?.is_in_memory())
    }
}

impl OpenPool<'_> {
    fn id_note(&self, name: &PoolName) -> PathBuf {
        self.join(POOLS).join(format!("{name}.id"))
    }

    /// Whether the extra pool has been opened, and this one knows of no volume in it.
    pub(super) fn has_yet_to_note(&self, extra: &Pool) -> bool {
        extra.known_id().is_some() && !self.id_note(extra.name()).exists()
    }

    /// From then on, the lack of that pool is a loss. The caller has a key's lock, so others may be writing the same.
    pub(super) fn note_id_of(&self, extra: &Pool) -> Result<()> {
        let (path, id) = (self.id_note(extra.name()), extra.known_id().unwrap_or_default());
        if files::read(&path)?.is_some_and(|noted| noted == id.as_bytes()) {
            return Ok(());
        }
        files::make_lasting_folder(&self.join(POOLS))?;
        files::remove(&path)?;
        Ok(files::create_whole(&path, id.as_bytes()).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pools_are_read_as_people_type_them_and_none_may_overlap() {
        let all = ExtraPool::parse_list(" Fast = /mnt/fast/ ,\r\nbig=LVM:/dev/vg0/thin:200%\n").unwrap();
        let paths: Vec<_> = all.iter().map(|pool| (pool.name.as_str(), pool.path("/p".as_ref()))).collect();
        assert_eq!(paths, [("fast", "/mnt/fast".into()), ("big", "/p/pools/big".into())]);

        for bad in
            ["/mnt/a", "default=/a", "a=", "a=mnt", "../a=/a", "a=/dev/sdb", "a=lvm:vg", "a=lvm:v/t:50%", "a=lvm:v/t:2"]
        {
            assert!(ExtraPool::parse_list(bad).is_err(), "{bad}");
        }
        for clash in ["a=/a,A=/b", "a=/a,b=/a/b", "a=/p/a", "a=lvm:v/t,b=lvm:v/t:200%"] {
            assert!(ExtraPool::check_apart(&ExtraPool::parse_list(clash).unwrap(), "/p".as_ref()).is_err(), "{clash}");
        }
    }
}
