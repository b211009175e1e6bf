//! Serves the node's kubelet, wherever it keeps its directory and through its restarts.

mod discovery;
pub mod pods;
mod registration;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use discovery::{Hint, Home, processes};
use futures_util::FutureExt;
pub use registration::Obstacle;
use tokio::sync::watch;
use tonic::service::Routes;

use crate::csi::transport::{self, Listener};
use crate::host::{self, Context, Namespace};

pub const CSI_SOCKET: &str = "csi.sock";
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no kubelet in sight has this pod's volumes mounted; run the pod privileged, with hostPID and a Secret or \
         memory volume, or set the chart's kubeletDir (--kubelet-dir)"
    )]
    NoKubelet,
    #[error(
        "{path:?} is not this node's kubelet directory, as there is no {missing:?}; set the chart's kubeletDir \
         (--kubelet-dir) to the kubelet's --root-dir, or leave it out to have it found"
    )]
    WrongDirectory { path: PathBuf, missing: PathBuf },
    #[error(transparent)]
    Host(#[from] host::Error),
    #[error(transparent)]
    Transport(#[from] transport::Error),
}

pub struct Kubelet {
    driver: String,
    hint: Hint,
    home: Home,
    namespace: Namespace,
    obstacle: watch::Sender<Option<Obstacle>>,
    /// Keeps [`Self::lasting_folder`] valid.
    plugin_folder: File,
}

impl Kubelet {
    /// Finds the kubelet and makes `namespace` follow it.
    pub fn find(driver: &str, hint: Hint, namespace: Namespace) -> Result<Self, Error> {
        let home = Home::find(&hint)?;
        follow(&home, &namespace);
        let plugin_folder = open(&namespace, &plugin_folder(&home.directory, driver))?;
        let obstacle = watch::Sender::new(Some(Obstacle::NotYet));
        Ok(Self { driver: driver.to_owned(), hint, home, namespace, obstacle, plugin_folder })
    }

    /// A path, good in this process alone, to a folder on the node that outlasts the pod.
    pub fn lasting_folder(&self) -> PathBuf {
        host::files::path_through(&self.plugin_folder)
    }

    pub fn directory(&self) -> &Path {
        &self.home.directory
    }

    pub fn obstacle(&self) -> watch::Receiver<Option<Obstacle>> {
        self.obstacle.subscribe()
    }

    /// Completes if the kubelet refuses the driver because a topology key is already a node label with another value.
    pub fn label_collision(&self) -> impl Future<Output = ()> + use<> {
        let mut obstacle = self.obstacle();
        async move {
            let is_collision = |it: &_| matches!(it, Some(Obstacle::Refused(text)) if text.contains("collision"));
            if obstacle.wait_for(is_collision).await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Serves until `shutdown`. The kubelet registers the driver again whenever either of them restarts.
    pub async fn serve(mut self, csi: Routes, shutdown: impl Future<Output = ()> + Clone + Send) -> Result<(), Error> {
        loop {
            let (folder, registry) =
                (plugin_folder(&self.home.directory, &self.driver), self.home.directory.join("plugins_registry"));
            // The watcher sends this socket's path as the HTTP/2 authority. With an @ in it, that is a valid one.
            let registration_socket = format!("{}@reg.sock", self.driver);
            let sockets = [folder.join(CSI_SOCKET), registry.join(&registration_socket)];
            let csi_listener = Listener::bind_in(open(&self.namespace, &folder)?.into(), CSI_SOCKET)?;
            let listener = Listener::bind_in(open(&self.namespace, &registry)?.into(), &registration_socket)?;
            let registration =
                registration::routes(&self.driver, sockets[0].display().to_string(), self.obstacle.clone());

            let (shutdown, displaced) = (shutdown.clone(), self.displaced(&sockets));
            let is_shutdown = async {
                tokio::select! {
                    () = shutdown => true,
                    () = displaced => false,
                }
            }
            .shared();
            tokio::try_join!(
                transport::serve(csi_listener, csi.clone(), is_shutdown.clone().map(drop)),
                transport::serve(listener, registration, is_shutdown.clone().map(drop)),
            )?;
            if is_shutdown.await {
                return Ok(());
            }
            self.obstacle.send_replace(Some(Obstacle::NotAgain));
        }
    }

    /// Returns when the sockets need binding anew: someone has removed one, the kubelet is in a new namespace, or it
    /// has refused the driver, which it would not try again (kubernetes/kubernetes#133725).
    async fn displaced(&mut self, sockets: &[PathBuf]) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if matches!(*self.obstacle.borrow(), Some(Obstacle::Refused(_))) {
                return tokio::time::sleep(PAUSE_AFTER_REFUSAL).await;
            }
            if self.home.may_be_stale()
                && let Ok(found) = Home::find(&self.hint)
            {
                let has_moved = !std::mem::replace(&mut self.home, found).is_same_as(&self.home);
                if has_moved {
                    return follow(&self.home, &self.namespace);
                }
            }
            let are_there = self.namespace.enter(|| host::Result::Ok(sockets.iter().all(|socket| socket.exists())));
            if matches!(are_there, Ok(false)) {
                return tracing::warn!("a socket in the kubelet's directory was removed; binding it again");
            }
        }
    }
}

fn follow(home: &Home, namespace: &Namespace) {
    tracing::info!(directory = ?home.directory, "found the kubelet");
    if let Some((_, view)) = &home.process {
        namespace.follow(view.clone());
    }
}

pub fn plugin_folder(directory: &Path, driver: &str) -> PathBuf {
    directory.join("plugins").join(driver)
}

fn open(namespace: &Namespace, folder: &Path) -> host::Result<File> {
    namespace
        .enter(|| fs::create_dir_all(folder).and_then(|()| File::open(folder)).doing(|| format!("open {folder:?}")))
}
