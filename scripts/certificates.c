// Lets the wheel's OpenSSL find the certificates of any Linux distribution. By itself it looks only for /etc/ssl/cert.pem
// and for hashed names in /etc/ssl/certs, and RHEL 8 has neither. This library is loaded before libssl, so the tools
// call this function in place of libssl's.

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdlib.h>

static const char * const BUNDLES[] = {
    "/etc/ssl/certs/ca-certificates.crt",                // Debian, Arch, Gentoo and NixOS
    "/etc/pki/tls/certs/ca-bundle.crt",                  // RHEL and its kin, and Amazon Linux
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", // Fedora
    "/etc/ssl/ca-bundle.pem",                            // SUSE
};

int SSL_CTX_set_default_verify_paths(SSL_CTX * context) {
    // A user who names certificates gets no others from here.
    if (!getenv("SSL_CERT_FILE") && !getenv("SSL_CERT_DIR")) {
        ERR_set_mark();
        for (size_t i = 0; i < sizeof(BUNDLES) / sizeof(*BUNDLES); ++i) {
            if (SSL_CTX_load_verify_file(context, BUNDLES[i])) {
                break;
            }
        }
        ERR_pop_to_mark();
    }

    return SSL_CTX_set_default_verify_file(context) && SSL_CTX_set_default_verify_dir(context) &&
           SSL_CTX_set_default_verify_store(context);
}
