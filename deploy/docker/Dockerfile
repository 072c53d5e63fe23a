# deploy/image prepares the folder "root" with the static binary, config.yaml and an empty /tmp.
FROM scratch
COPY root /
ENV PATH=/usr/local/bin
USER 65532:65532
EXPOSE 6380 9380
# This asks only whether the proxy runs, since restarting it would not bring Redis back.
HEALTHCHECK --interval=10s --timeout=5s CMD ["cacheproxy", "health"]
ENTRYPOINT ["cacheproxy"]
CMD ["serve", "--config", "/etc/cacheproxy/config.yaml"]
