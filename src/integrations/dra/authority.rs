//! Making the kubelet's registration calls acceptable to the `h2` crate.
//!
//! On that socket alone, the kubelet gives the socket's path as the HTTP/2 `:authority`, and `h2` refuses every
//! request whose authority is not a host name. So it is overwritten in a connection's first request. Later ones
//! only refer back to that.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, copy};
use tokio::net::UnixStream;

const PREFACE_BYTES: u64 = 24;
const HEADERS_FRAME: u8 = 1;
/// HPACK's first byte for a new value of `:authority`. The other fields that start with a colon come next.
const AUTHORITY: u8 = 0x41;
const HUFFMAN_CODED: u8 = 0x80;

/// The connection as the server is to see it.
pub(super) fn with_valid_authority(kubelet: UnixStream) -> DuplexStream {
    let (theirs, ours) = tokio::io::duplex(1 << 12);
    let ((requests, mut to_kubelet), (mut answers, to_server)) = (kubelet.into_split(), tokio::io::split(ours));
    tokio::spawn(async move {
        tokio::select! {
            _ = forward(requests, to_server) => {}
            _ = copy(&mut answers, &mut to_kubelet) => {}
        }
    });
    theirs
}

async fn forward(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<u64> {
    copy(&mut (&mut from).take(PREFACE_BYTES), &mut to).await?;
    let mut head = [0; 9];
    while head[3] != HEADERS_FRAME {
        from.read_exact(&mut head).await?;
        let mut body = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        from.read_exact(&mut body).await?;
        if head[3] == HEADERS_FRAME {
            overwrite_authority(&mut body);
        }
        to.write_all(&[&head[..], &body].concat()).await?;
    }
    copy(&mut from, &mut to).await
}

/// With as many plain letters as it had bytes, so that no length changes. `None` if it has none where expected.
fn overwrite_authority(mut fields: &mut [u8]) -> Option<()> {
    loop {
        fields = match fields {
            // A field that a table has whole.
            [0x80..=0xff, rest @ ..] => rest,
            [name @ AUTHORITY..=0x47, first, rest @ ..] => {
                let (length, rest) = match (*first & !HUFFMAN_CODED, rest) {
                    (127, [more @ 0..=127, rest @ ..]) => (127 + usize::from(*more), rest),
                    (length, rest) => (length.into(), rest),
                };
                let (value, rest) = rest.split_at_mut_checked(length)?;
                if *name == AUTHORITY {
                    *first &= !HUFFMAN_CODED;
                    value.fill(b'x');
                    return Some(());
                }
                rest
            }
            _ => return None,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_authority_changes_and_a_block_that_is_cut_short_stays_as_it_is() {
        let sent = *b"\x83\x86\x45\x82\x41\x41\x41\x83\x01\x02\x03\x5f\x01a";
        let mut fields = sent;
        assert_eq!(overwrite_authority(&mut fields), Some(()));
        assert_eq!(&fields, b"\x83\x86\x45\x82\x41\x41\x41\x03xxx\x5f\x01a");
        for length in 0..11 {
            let mut fields = sent;
            assert_eq!((overwrite_authority(&mut fields[..length]), fields), (None, sent));
        }

        let mut long = [&[AUTHORITY, 0xff, 3][..], &[7; 131]].concat();
        overwrite_authority(&mut long);
        assert_eq!(long, [&[AUTHORITY, 0x7f, 3][..], &[b'x'; 130], &[7]].concat());
    }
}
