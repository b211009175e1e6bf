use std::ffi::{CString, OsStr};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use rustix::fs::{FileType, Mode, Timespec};

use super::*;
use crate::seeded;

fn name() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![1..=255u8, prop::sample::select(b"\n=%3D25 ".as_slice())], 1..130)
}

fn layout() -> impl Strategy<Value = Layout> {
    (vec((1..1u64 << 30, 1..3u64), 0..4), 0..1u64 << 40).prop_map(|(runs, tail)| {
        let (mut end, mut extents) = (0, Vec::new());
        for (hole, blocks) in runs {
            extents.push(end + hole * 512..end + (hole + blocks) * 512);
            end += (hole + blocks) * 512;
        }
        Layout { length: end + tail, extents }
    })
}

fn member() -> impl Strategy<Value = Member> {
    let path = || name().prop_map(|name| PathBuf::from(OsStr::from_bytes(&name)));
    let content = prop_oneof![
        (0..1200u64).prop_map(|length| (FileType::RegularFile, Content::File(Layout::dense(length)))),
        layout().prop_map(|layout| (FileType::RegularFile, Content::File(layout))),
        path().prop_map(|target| (FileType::Symlink, Content::Symlink(target))),
    ];
    let time = (any::<i64>(), prop_oneof![Just(0), 0..1_000_000_000i64]);
    (path(), content, 0..u32::MAX, time, btree_map(name(), vec(any::<u8>(), 0..99), 0..2)).prop_map(
        |(path, (kind, content), owner, (tv_sec, tv_nsec), extended)| {
            let extended = extended.into_iter().map(|(name, value)| (CString::new(name).unwrap(), value)).collect();
            let (mode, modified) = (Mode::from_raw_mode(owner & 0o7777), Timespec { tv_sec, tv_nsec });
            let attributes = Attributes { kind, mode, owner, group: owner / 2, accessed: modified, modified, extended };
            Member { path, content, attributes }
        },
    )
}

fn stored_bytes(member: &Member) -> usize {
    if let Content::File(layout) = &member.content { layout.stored_bytes() as usize } else { 0 }
}

fn write(members: &[Member]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes, "label").unwrap();
    for member in members {
        writer.append(member).unwrap();
        writer.write_all(&vec![7; stored_bytes(member)]).unwrap();
    }
    writer.finish().unwrap();
    bytes
}

fn read(bytes: &[u8]) -> io::Result<Vec<Member>> {
    let (mut reader, mut members) = (Reader::new(bytes)?, Vec::new());
    while let Some(member) = reader.next_member()? {
        reader.fill(&mut vec![0; stored_bytes(&member).min(bytes.len())])?;
        members.push(member);
    }
    Ok(members)
}

fn is_refused(bytes: &[u8]) -> bool {
    read(bytes).is_err_and(|error| Fault::behind(&error).is_some())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn members_read_back_as_they_were_written(members in vec(member(), 1..4)) {
        prop_assert_eq!(read(&write(&members)).unwrap(), members);
    }

    #[test]
    fn a_stream_that_is_cut_at_any_block_or_within_one_is_refused(members in vec(member(), 1..3), within in 1..BLOCK) {
        let bytes = write(&members);
        for end in (0..bytes.len()).step_by(BLOCK) {
            prop_assert!(is_refused(&bytes[..end]) && is_refused(&bytes[..end + within]), "cut at {end}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3, ..seeded() })]

    #[test]
    fn a_stream_with_any_one_byte_changed_is_refused(member in member(), change in 1..=255u8) {
        let mut bytes = write(&[member]);
        for index in 0..bytes.len() {
            bytes[index] ^= change;
            prop_assert!(is_refused(&bytes), "byte {index}");
            bytes[index] ^= change;
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1, ..seeded() })]

    #[test]
    fn a_member_that_the_reader_would_refuse_is_not_written(mut member in member()) {
        member.attributes.extended = vec![(c"user.large".into(), vec![7; 2 << 20])];

        let outcome = Writer::new(io::sink(), "label").unwrap().append(&member);

        prop_assert!(matches!(Fault::behind(&outcome.unwrap_err()), Some(Fault::Excess(_))));
    }
}
