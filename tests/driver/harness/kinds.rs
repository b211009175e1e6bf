//! The kinds of volume that tests ask for. Their one list also gives the cases of `Store`'s contract suite.

use super::{MIB, Variant};

/// Passes the list to another macro, after that macro's own arguments. A new store adds an entry here.
///
/// - `store` is the volume's `type`, and `content` the name of its data in the pool.
/// - `reserved` is its `preallocate`. Requests name both, so that a kind means the same whatever the defaults are.
/// - `filesystem` is the one that is asked for, and `mib` the size unless a test asks for another.
/// - `files` says that a workload gets a folder, and `device` that a loop device of the volume's size is behind it.
/// - `contract` puts it through the whole suite. Without it, a kind joins only the tests that name it.
macro_rules! with_kinds {
    ($then:ident $($arguments:tt)*) => {
        $crate::harness::$then! {
            [$($arguments)*]
            // kind   store        content  reserved filesystem mib  files  device contract
            Directory ["directory" "data"   false    ""         32]  [true  false  true]
            Ext4      ["image"     "image"  false    "ext4"     32]  [true  true   true]
            Xfs       ["image"     "image"  false    "xfs"      320] [true  true   false]
            Btrfs     ["image"     "image"  false    "btrfs"    256] [true  true   false]
            Block     ["image"     "image"  false    ""         32]  [false true   true]
            Reserved  ["image"     "image"  true     "ext4"     32]  [true  true   true]
        }
    };
}

macro_rules! define_kind {
    ([] $(
        $kind:ident [$store:tt $content:tt $reserved:tt $filesystem:tt $mib:tt] [$files:tt $device:tt $contract:tt]
    )+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $($kind),+
        }

        impl Kind {
            pub const ALL: [Self; [$(Self::$kind),+].len()] = [$(Self::$kind),+];

            pub fn store(self) -> &'static str {
                if self.is_thin() { "thin" } else { match self { $(Self::$kind => $store),+ } }
            }

            pub fn content_name(self) -> &'static str {
                if self.is_thin() { "logical-volume" } else { match self { $(Self::$kind => $content),+ } }
            }

            pub fn is_reserved(self) -> bool {
                match self { $(Self::$kind => $reserved),+ }
            }

            pub fn is_thin(self) -> bool {
                Variant::of(self) == Variant::Thin
            }

            /// Empty for directories and block volumes.
            pub fn fs_type(self) -> &'static str {
                match self { $(Self::$kind => $filesystem),+ }
            }

            /// The size of a test's volume unless it asks for another.
            pub fn small_size(self) -> i64 {
                match self { $(Self::$kind => $mib * MIB),+ }
            }

            pub fn has_files(self) -> bool {
                match self { $(Self::$kind => $files),+ }
            }

            pub fn has_device(self) -> bool {
                match self { $(Self::$kind => $device),+ }
            }
        }
    };
}

with_kinds!(define_kind);

/// Turns `fn name(&Sandbox, Kind) -> Result<()>` into one test for each kind: `test_each_kind!(name: Ext4, Block)`.
macro_rules! test_each_kind {
    ($name:ident: $($kind:ident),+) => {
        #[allow(non_snake_case)]
        mod $name {
            $($crate::harness::test_kind!($name $kind);)+
        }
    };
}

/// Like `test_each_kind!`, for each case of the contract suite: `test_each_store!(name)`.
///
/// `name if files` and `name if device` keep to the cases that have those. `name, and Xfs, Btrfs` adds kinds.
macro_rules! test_each_store {
    ($name:ident $(if $need:ident)? $(, and $($extra:ident),+)?) => {
        #[allow(non_snake_case)]
        mod $name {
            $crate::harness::with_kinds!(test_cases $name [$($need)?]);
            $($($crate::harness::test_kind!($name $extra);)+)?
        }
    };
}

macro_rules! test_cases {
    ([$name:ident $need:tt] $($kind:ident $values:tt $flags:tt)+) => {
        $($crate::harness::test_cases!($name $kind $need $flags);)+
    };
    ($name:ident $kind:ident [] [$files:tt $device:tt true]) => { $crate::harness::test_kind!($name $kind); };
    ($name:ident $kind:ident [files] [true $device:tt true]) => { $crate::harness::test_kind!($name $kind); };
    ($name:ident $kind:ident [device] [$files:tt true true]) => { $crate::harness::test_kind!($name $kind); };
    ($name:ident $kind:ident [$(files)? $(device)?] $flags:tt) => {};
}

macro_rules! test_kind {
    ($name:ident $kind:ident) => {
        #[test]
        fn $kind() -> $crate::harness::Result<()> {
            $crate::harness::sandbox(|sandbox| super::$name(sandbox, $crate::harness::Kind::$kind))
        }
    };
}

pub(crate) use {define_kind, test_cases, test_each_kind, test_each_store, test_kind, with_kinds};
