//! Images as device-mapper mappings, and the passing snapshots through which a volume in use is copied.

mod backups;
mod copies;
mod devices;
mod kills;
mod mappings;
mod moves;
mod power;
mod reservation;
mod scene;
mod writer;
