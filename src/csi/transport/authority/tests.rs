use loona_hpack::Encoder;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::frame::{END_STREAM, PADDED, PRIORITY};
use super::*;

const DATA: u8 = 0x0;

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

/// What a client means, whatever the framing and compression.
#[derive(Clone, Debug, PartialEq)]
enum Message {
    Headers { stream: u32, end_stream: bool, priority: Option<[u8; 5]>, fields: Fields },
    Other { kind: u8, flags: u8, stream: u32, payload: Vec<u8> },
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn flag(flag: u8, set: bool) -> u8 {
    if set { flag } else { 0 }
}

fn send(messages: &[Message], padding: Option<u8>, fragment_bytes: usize) -> Vec<u8> {
    let mut encoder = Encoder::new();
    let mut bytes = Vec::new();
    for message in messages {
        match message {
            Message::Other { kind, flags, stream, payload } => bytes.extend(frame(*kind, *flags, *stream, payload)),
            Message::Headers { stream, end_stream, priority, fields } => {
                let block = encoder.encode(fields.iter().map(|(name, value)| (&name[..], &value[..])));
                let mut fragments = block.chunks(fragment_bytes);
                let mut first = Vec::from_iter(padding);
                first.extend(priority.iter().flatten().chain(fragments.next().unwrap_or_default()));
                first.extend(vec![0; padding.unwrap_or(0).into()]);
                let flags = flag(END_STREAM, *end_stream)
                    | flag(PADDED, padding.is_some())
                    | flag(PRIORITY, priority.is_some())
                    | flag(END_HEADERS, fragments.len() == 0);
                bytes.extend(frame(HEADERS, flags, *stream, &first));
                while let Some(fragment) = fragments.next() {
                    bytes.extend(frame(CONTINUATION, flag(END_HEADERS, fragments.len() == 0), *stream, fragment));
                }
            }
        }
    }
    bytes
}

fn next_frame<'a>(bytes: &mut &'a [u8]) -> (Head, &'a [u8]) {
    let head = Head::parse(bytes.split_off(..Head::BYTES).unwrap().try_into().unwrap());
    assert!(head.length <= MAX_FRAME_BYTES);
    (head, bytes.split_off(..head.length).unwrap())
}

fn receive(bytes: &[u8]) -> Vec<Message> {
    let mut bytes = bytes.strip_prefix(PREFACE).unwrap();
    let mut messages = Vec::new();
    while !bytes.is_empty() {
        let (mut head, mut payload) = next_frame(&mut bytes);
        let Head { kind, flags, stream, .. } = head;
        if kind != HEADERS {
            messages.push(Message::Other { kind, flags, stream, payload: payload.to_vec() });
            continue;
        }
        let priority = head.has(PRIORITY).then(|| payload.split_off(..5).unwrap().try_into().unwrap());
        let mut block = payload.to_vec();
        while !head.has(END_HEADERS) {
            (head, payload) = next_frame(&mut bytes);
            assert_eq!((head.kind, head.flags & !END_HEADERS, head.stream), (CONTINUATION, 0, stream));
            block.extend(payload);
        }
        let fields = Decoder::new().decode(&block).unwrap();
        messages.push(Message::Headers { stream, end_stream: flags & END_STREAM != 0, priority, fields });
    }
    messages
}

/// Feeds the preface and `frames` in chunks of the given sizes, over and over.
fn rewrite(frames: &[u8], chunk_sizes: &[usize]) -> Result<BytesMut, Malformed> {
    let input = [PREFACE, frames].concat();
    let (mut rest, mut rewriter, mut output) = (&input[..], Rewriter::new(), BytesMut::new());
    let mut chunk_sizes = chunk_sizes.iter().cycle();
    while !rest.is_empty() {
        let before = output.len();
        let used = rewriter.step(&rest[..rest.len().min(*chunk_sizes.next().unwrap())], &mut output)?;
        assert!(used > 0 && output.len() - before <= MAX_BLOCK_BYTES + 4 * Head::BYTES);
        rest = &rest[used..];
    }
    Ok(output)
}

fn message() -> impl Strategy<Value = Message> {
    let name = prop::sample::select(&[":authority", ":path", "te", "x-trace", "x-other"][..]);
    let value = prop_oneof![
        8 => "/a/b\\.sock|a%2Fb\\.sock|[a-z]{0,3}",
        1 => (100..12_000_usize).prop_map(|length| "v".repeat(length)),
    ];
    let fields = vec((name.prop_map(Vec::from), value.prop_map(Vec::from)), 0..6);
    let kind = (0..12_u8).prop_filter("no header frame", |kind| ![HEADERS, CONTINUATION].contains(kind));
    prop_oneof![
        (1..1_u32 << 31, any::<bool>(), any::<Option<[u8; 5]>>(), fields).prop_map(
            |(stream, end_stream, priority, fields)| Message::Headers { stream, end_stream, priority, fields }
        ),
        (kind, any::<u8>(), 0..9_u32, vec(any::<u8>(), 0..40))
            .prop_map(|(kind, flags, stream, payload)| Message::Other { kind, flags, stream, payload }),
    ]
}

fn garbled_frame() -> impl Strategy<Value = Vec<u8>> {
    let kind = prop_oneof![3 => Just(HEADERS), 1 => Just(CONTINUATION), 1 => Just(DATA)];
    (kind, any::<u8>(), vec(any::<u8>(), 0..24)).prop_map(|(kind, flags, payload)| frame(kind, flags, 1, &payload))
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn only_the_authority_changes_whatever_the_framing_and_chunking(
        mut messages in vec(message(), 0..10),
        padding in option::of(any::<u8>()),
        fragment_bytes in prop_oneof![1..30_usize, Just(16_000)],
        chunk_sizes in vec(1..60_usize, 1..5),
    ) {
        let input = send(&messages, padding, fragment_bytes);
        let output = rewrite(&input, &chunk_sizes)?;
        prop_assert_eq!(&output, &rewrite(&input, &[usize::MAX])?);

        for message in &mut messages {
            if let Message::Headers { fields, .. } = message {
                for (_, value) in fields.iter_mut().filter(|(name, _)| name == b":authority") {
                    *value = "localhost".into();
                }
            }
        }
        prop_assert_eq!(receive(&output), messages);
    }

    #[test]
    fn garbage_has_the_same_outcome_in_any_chunking(
        frames in vec(garbled_frame(), 0..4),
        tail in vec(any::<u8>(), 0..30),
        chunk_sizes in vec(1..20_usize, 1..5),
    ) {
        let input = [frames.concat(), tail].concat();
        prop_assert_eq!(rewrite(&input, &chunk_sizes), rewrite(&input, &[usize::MAX]));
    }
}

#[test]
fn huffman_coding_and_table_size_updates_are_followed() {
    // Resizes the table to 256 bytes, then stores `:path` with the coded value from RFC 7541, appendix C.4.1.
    let first = hex::decode("3fe101448cf1e3c2e5f23a6ba0ab90f4ff").unwrap();
    let input = [frame(HEADERS, END_HEADERS, 1, &first), frame(HEADERS, END_HEADERS, 3, &[0xbe])].concat();

    let fields = vec![(":path".into(), "www.example.com".into())];
    let expected =
        [1, 3].map(|stream| Message::Headers { stream, end_stream: false, priority: None, fields: fields.clone() });
    assert_eq!(receive(&rewrite(&input, &[1]).unwrap()), expected);
}

#[test]
fn broken_or_oversized_header_blocks_end_the_connection() {
    let whole = |flags, payload: &[u8]| frame(HEADERS, END_HEADERS | flags, 1, payload);
    let open = frame(HEADERS, 0, 1, &[]);
    let one_entry_many_times = [&[0x40, 1, b'x', 100][..], &[b'v'; 100], &[0xbe; 10_000]].concat();
    let table_of_8_kib = [0x3f, 0xe1, 0x3f, 0x82];
    for (input, fault) in [
        (whole(0, &[0x82; MAX_FRAME_BYTES + 1]), Malformed::FrameTooLarge),
        (whole(0, &one_entry_many_times), Malformed::BlockTooLarge),
        ([open.clone(), frame(CONTINUATION, 0, 1, &[0; 10_000]).repeat(7)].concat(), Malformed::BlockTooLarge),
        (whole(PADDED, &[2, 0]), Malformed::Truncated),
        (whole(PRIORITY, &[0; 4]), Malformed::Truncated),
        (frame(CONTINUATION, END_HEADERS, 1, &[]), Malformed::OutOfOrder),
        ([open.clone(), frame(DATA, 0, 1, &[])].concat(), Malformed::OutOfOrder),
        ([open, frame(CONTINUATION, END_HEADERS, 3, &[])].concat(), Malformed::OutOfOrder),
        (whole(0, &table_of_8_kib), DecoderError::InvalidMaxDynamicSize.into()),
        (whole(0, &[0xbe]), DecoderError::HeaderIndexOutOfBounds.into()),
    ] {
        assert_eq!(rewrite(&input, &[usize::MAX]), Err(fault));
    }
}
